// What a node tells the shards: each change of its blocks, and after a change of the members all
// the keys that have moved.

#include <towpath/kv/directory/directory.hpp>

#include <towpath/core/rendezvous.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

constexpr std::size_t tags_per_message = std::size_t{1} << 18U;
constexpr std::size_t prefetch_distance = 8;

// A slice of a move takes about as long as one of a purge, if it scores this many shards a block.
constexpr std::size_t scores_per_block = 8;

} // namespace

directory::shard_pair directory::shards_for(std::uint64_t tag, const shard_list& shards) {
  std::pair<std::uint64_t, channel_id> first;
  std::pair<std::uint64_t, channel_id> second;
  for (const auto& [id, link] : shards) {
    const std::pair scored{rendezvous_score(static_cast<std::uint64_t>(id), tag), link};
    second = std::max(second, std::min(first, scored));
    first = std::max(first, scored);
  }
  return {first.second, first.second == own_link ? second.second : first.second};
}

void directory::set_members(const std::vector<member>& others, time_point now) {
  auto all = others;
  if (!others.empty())
    all.push_back({own_link, self_});
  auto earlier = std::exchange(peers_, {});
  former_shards_.push_back(std::exchange(shards_, {}));
  view_ = 0;
  for (const auto& each : all) {
    if (!peers_.insert(earlier.extract(each.link)).inserted)
      peers_.emplace(each.link, peer{each});
    shards_.emplace_back(each.id, each.link);
    view_ += rendezvous_score(static_cast<std::uint64_t>(each.id), 0);
  }
  for (auto& [link, gone] : earlier)
    if (gone.part.size() != 0)
      departed_.emplace_back(std::move(gone.part),
                             link == own_link ? miss_reason{} : miss_reason::holder_lost);
  view_ |= 1U;
  trusts_shards_ = false;
  move_cursor_ = 0;
  if (is_in_cluster())
    move_slice(now);
  else
    former_shards_.clear();
  for (auto& [number, work] : searches_) {
    std::erase_if(work.asked, [this](const auto& each) { return !peers_.contains(each.first); });
    work.complete = false;
    work.outdated = true;
  }
}

void directory::move_slice(time_point now) {
  announcements batches;
  const auto move = [&](const block_key& key) {
    const auto tag = tag_of(key);
    const auto wanted = shards_for(tag, shards_);
    std::array<bool, 2> is_known{true, true};
    for (const auto& former : former_shards_) {
      const auto had = shards_for(tag, former);
      for (std::size_t at = 0; at < 2; ++at) {
        is_known[at] = is_known[at] && !former.empty() && std::ranges::count(had, wanted[at]) != 0;
        if (!former.empty() && std::ranges::count(wanted, had[at]) == 0)
          add_loss(batches, had[at], tag, {}, now);
      }
    }
    for (std::size_t at = 0; at < (wanted[0] == wanted[1] ? 1U : 2U); ++at)
      if (!is_known[at])
        batches[wanted[at]].tags.push_back(tag);
  };
  const auto scores = shards_.size() * (1 + former_shards_.size());
  if (own_.scan(move_cursor_, 1 + slice_ * scores_per_block / scores, move)) {
    former_shards_.clear();
    // Every shard has to hear that it is complete.
    for (const auto& [link, each] : peers_)
      batches[link];
  }
  send_all(batches, now);
  for (auto& [link, each] : peers_)
    each.slice_end = each.answered + each.awaited.size();
}

void directory::do_slice(time_point now) {
  if (now < next_slice())
    return;
  if (!former_shards_.empty())
    return move_slice(now);
  auto& part = departed_.front().first;
  part.take_some(slice_, [this, why = departed_.front().second](auto tag) { lost_.add(tag, why); });
  if (part.size() == 0)
    departed_.pop_front();
}

/// A question must not wait behind many slices, so the next waits for the answers to the last.
time_point directory::next_slice() const {
  if (former_shards_.empty())
    return departed_.empty() ? never : time_point{};
  time_point next;
  for (const auto& [link, each] : peers_)
    if (each.answered < each.slice_end)
      next = std::max(next, each.awaited[0] + answer_timeout);
  return next;
}

void directory::announce(std::span<const key_change> changed, time_point now) {
  announcements batches;
  for (std::size_t at = 0; at < changed.size(); ++at) {
    if (at + prefetch_distance < changed.size() && changed[at].why != miss_reason{})
      lost_.prefetch(tag_of(changed[at + prefetch_distance].key));
    const auto& [key, why] = changed[at];
    const auto tag = tag_of(key);
    lost_.add(tag, why);
    if (!is_in_cluster())
      continue;
    const auto wanted = shards_for(tag, shards_);
    const bool has = own_.has(key);
    for (const auto link : std::span{wanted}.first(wanted[0] == wanted[1] ? 1 : 2))
      if (has)
        batches[link].tags.push_back(tag);
      else
        add_loss(batches, link, tag, why, now);
    // A move under way would no longer come across the key.
    for (const auto& former : former_shards_)
      for (const auto link : shards_for(tag, former))
        if (!has && std::ranges::count(wanted, link) == 0)
          add_loss(batches, link, tag, why, now);
  }
  send_all(batches, now);
}

void directory::add_loss(announcements& batches, channel_id link, std::uint64_t tag,
                         miss_reason why, time_point now) {
  if (!peers_.contains(link))
    return;
  auto& batch = batches[link];
  if (!batch.lost_tags.empty() && batch.loss() == why && batch.lost_tags.back() == tag)
    return;
  // A message has one reason.
  if (!batch.lost_tags.empty() && batch.loss() != why) {
    announcements full;
    full[link] = std::exchange(batch, {});
    send_all(full, now);
  }
  batch.set_loss(why);
  batch.lost_tags.push_back(tag);
}

void directory::send_all(announcements& batches, time_point now) {
  const auto take_some = [](std::vector<std::uint64_t>& tags) {
    const auto first = tags.end() - std::min<std::ptrdiff_t>(std::ssize(tags), tags_per_message);
    std::vector some(first, tags.end());
    tags.erase(first, tags.end());
    return some;
  };
  for (auto& [link, batch] : batches)
    for (bool is_last = false; !is_last;) {
      directory_message part{.purpose = batch.purpose,
                             .tags = take_some(batch.tags),
                             .lost_tags = take_some(batch.lost_tags)};
      is_last = batch.tags.empty() && batch.lost_tags.empty();
      part.view = is_last && former_shards_.empty() ? view_ : 0;
      send(link, part, now);
    }
}

miss_reason directory::loss_of(std::uint64_t tag) const {
  for (const auto& [part, why] : departed_)
    if (why != miss_reason{} && part.contains(tag))
      return why;
  return lost_.find(tag);
}

} // namespace towpath::kv
