#include <towpath/kv/leader/flush_accounts.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>

namespace towpath::kv {
namespace {

std::string describe(const lost_blocks& lost, const slow_tier& tier) {
  return fmt::format(
      "{} blocks ({}) are not durable in the {} tier: {}", lost.blocks, format_size(lost.bytes),
      tier.name(),
      lost.without_room != 0
          ? "it had no room for them; raise its size, or free its file system"
          : "memory evicted them before they were written; store them again, since the stores of "
            "a client that has flushed wait for a tier that works");
}

} // namespace

std::vector<lost_blocks> flush_accounts::losses_of(loss_group group) const {
  std::vector<lost_blocks> all;
  for (const auto& tier : tiers_.slow()) {
    const auto found = tier.losses().find(group);
    all.push_back(found != tier.losses().end() ? found->second : lost_blocks{});
  }
  return all;
}

void flush_accounts::on_store(channel_id client, const block_space& space) {
  if (tiers_.slow().empty())
    return;
  const auto [mark, is_new] = accounts_[client].known.try_emplace(loss_group_of(space));
  if (is_new)
    mark->second = losses_of(mark->first);
}

void flush_accounts::on_flush(channel_id client) {
  accounts_[client].has_flushed = true;
  if (tiers_.slow().empty())
    note_warning("flush_without_tier", {},
                 "a flush made nothing durable, since the node has no tier below memory; give it "
                 "--disk or --s3");
  for (const auto& tier : tiers_.slow())
    if (tier.only_reused())
      note_warning("flush_with_filter", tier.name(),
                   fmt::format("a flush does not make blocks that were seen only once durable in "
                               "the {} tier, since its filter keeps them out",
                               tier.name()));
}

bool flush_accounts::is_patient(channel_id client) const {
  const auto found = accounts_.find(client);
  return found != accounts_.end() && found->second.has_flushed;
}

status flush_accounts::answer(channel_id client, const status& outcome) {
  auto& tiers = tiers_.slow();
  for (auto& tier : tiers) {
    tier.count_left_out();
    for (const auto& [group, lost] : tier.losses())
      reported_.try_emplace(group, tiers.size());
  }
  auto& own = accounts_[client].known;
  std::vector<lost_blocks> news(tiers.size());
  for (auto& [group, known] : own.empty() ? reported_ : own) {
    const auto all = losses_of(group);
    for (std::size_t at = 0; at < all.size(); ++at) {
      news[at].blocks += all[at].blocks - known[at].blocks;
      news[at].bytes += all[at].bytes - known[at].bytes;
      news[at].without_room += all[at].without_room - known[at].without_room;
    }
    known = reported_[group] = all;
  }
  std::vector<std::string> problems;
  if (!outcome)
    problems.push_back(outcome.error().message);
  for (std::size_t at = 0; at < tiers.size(); ++at)
    if (news[at].blocks != 0)
      problems.push_back(describe(news[at], tiers[at]));
  if (problems.empty())
    return {};
  return error{outcome ? errc::io : outcome.error().code, join(problems, "; ")};
}

} // namespace towpath::kv
