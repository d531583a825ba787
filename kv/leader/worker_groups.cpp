#include <towpath/kv/leader/worker_groups.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/warnings.hpp>

#include <algorithm>

namespace towpath::kv {

std::size_t worker_groups::group::acknowledged() const {
  return std::ranges::count_if(members, [](const auto& each) { return each.second.acknowledged; });
}

status worker_groups::join(call_id call, const join_request& wanted, time_point deadline) {
  const auto [rank, world_size] = wanted.rank;
  leave(call.client);
  auto& all = groups_.try_emplace(wanted.group, group{world_size, wanted.space}).first->second;
  if (all.world_size != world_size)
    return fail(errc::invalid_argument,
                "group {}: its other workers have a world size of {}, not {}", quote(wanted.group),
                all.world_size, world_size);
  if (all.space != wanted.space)
    return fail(
        errc::invalid_argument,
        "group {}: its other workers have another model, revision, dtype, page size or shape",
        quote(wanted.group));
  if (!all.members.try_emplace(rank, member{call.client, false, call.number, deadline}).second)
    return fail(errc::invalid_argument,
                "group {}: another worker has rank {}; give each engine its own group",
                quote(wanted.group), rank);
  answer_ready(all);
  return {};
}

status worker_groups::acknowledge(call_id call, const acknowledge_request& wanted,
                                  time_point deadline) {
  const auto rank = wanted.rank.rank;
  const auto found = groups_.find(wanted.group);
  if (found == groups_.end() || !found->second.members.contains(rank) ||
      found->second.members.at(rank).client != call.client)
    return fail(errc::stale_handle, "group {}: rank {} has not joined", quote(wanted.group), rank);
  found->second.members.at(rank) = {call.client, true, call.number, deadline};
  answer_ready(found->second);
  return {};
}

void worker_groups::answer_ready(group& all) {
  if (all.members.size() != all.world_size)
    return;
  const bool ready = all.acknowledged() == all.world_size;
  for (auto& [rank, each] : all.members)
    if (each.call && (ready || !each.acknowledged))
      out_.answer({each.client, *std::exchange(each.call, std::nullopt)},
                  ready ? reply{acknowledge_reply{}} : reply{join_reply{}});
}

void worker_groups::leave(channel_id client) {
  for (auto& [name, all] : groups_)
    std::erase_if(all.members, [client](const auto& each) { return each.second.client == client; });
  std::erase_if(groups_, [](const auto& each) { return each.second.members.empty(); });
}

error worker_groups::late(const std::string& name, const group& waiting, bool acknowledged) {
  constexpr std::size_t max_named = 16;
  std::vector<std::string> missing;
  for (std::uint32_t rank = 0; rank < waiting.world_size && missing.size() < max_named; ++rank)
    if (const auto found = waiting.members.find(rank);
        found == waiting.members.end() || (acknowledged && !found->second.acknowledged))
      missing.push_back(std::to_string(rank));
  return fail(errc::timeout,
              "group {} of {} workers still waits for rank {}; all of them must use the same node",
              quote(name), waiting.world_size, towpath::join(missing));
}

void worker_groups::advance(time_point now) {
  std::vector<channel_id> given_up;
  for (const auto& [name, all] : groups_)
    for (const auto& [rank, each] : all.members)
      if (each.call && each.deadline <= now) {
        const auto reason = late(name, all, each.acknowledged);
        note_warning("group_not_formed", name, reason.message);
        out_.answer({each.client, *each.call}, reason);
        given_up.push_back(each.client);
      }
  for (const auto client : given_up)
    leave(client);
}

time_point worker_groups::next_wakeup() const {
  auto next = never;
  for (const auto& [name, all] : groups_)
    for (const auto& [rank, each] : all.members)
      next = std::min(next, each.call ? each.deadline : never);
  return next;
}

std::vector<group_stats> worker_groups::stats() const {
  std::vector<group_stats> rows;
  rows.reserve(groups_.size());
  for (const auto& [name, all] : groups_)
    rows.push_back(
        {name, all.world_size, all.members.size(), all.acknowledged() == all.world_size});
  return rows;
}

} // namespace towpath::kv
