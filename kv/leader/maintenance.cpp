// What concerns all tiers at once: removing, purging, expiring, flushing and stopping.

#include <towpath/kv/leader/leader_state.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/text.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

constexpr std::size_t remembered_purges = 64;

// A sweep visits every block, and only frees space: a call never finds an expired block anyway.
constexpr int sweeps_per_ttl = 16;
constexpr duration min_sweep_interval = std::chrono::seconds{1};

} // namespace

slow_tier* leader_state::tier_named(std::string_view name) {
  const auto found = std::ranges::find(tiers_, name, &slow_tier::name);
  return found == tiers_.end() ? nullptr : &*found;
}

status leader_state::check_tier(const std::string& name) const {
  if (name.empty())
    return {};
  std::vector<std::string> names{config_.tier_name};
  for (const auto& tier : tiers_)
    names.push_back(tier.name());
  if (std::ranges::count(names, name) == 0)
    return fail(errc::not_found, "the node has no tier named {}; it has: {}", quote(name),
                join(names));
  return {};
}

/// An empty `tier` asks for nothing.
bool leader_state::is_in(const std::string& tier, const block_key& key) {
  const auto* slow = tier_named(tier);
  return tier.empty() || (slow != nullptr ? slow->state(key) : index_.state(index_.find(key))) ==
                             block_state::whole;
}

void leader_state::remove_everywhere(const block_key& key) {
  for (auto& tier : tiers_)
    tier.remove(key);
  index_.remove(index_.find(key));
  queue_may_move_ = true;
}

void leader_state::purge(const purge_filter& filter, purge_callback done, time_point now) {
  ++purges_;
  last_purges_.push_front(filter);
  last_purges_.resize(std::min(last_purges_.size(), remembered_purges));
  stores_.remove_if([&](const pending_store& store) {
    if (!matches(filter, store.wanted.space))
      return false;
    answer(store.client, store.call,
           {.refused = static_cast<std::uint32_t>(store.wanted.keys.size())});
    return true;
  });
  const auto counts = remove_purged(std::array{purge_record{filter}});
  begin_flush(false, {.done = [done = std::move(done), counts](const status& outcome) {
                if (outcome)
                  return done(counts);
                done(fail(outcome.error().code,
                          "{}; the blocks are hidden, but purge again once it is back",
                          outcome.error().message));
              }});
  settle(now);
}

void leader_state::catch_up(std::span<const purge_record> purges, time_point now) {
  for (const auto& [name, blocks] : remove_purged(purges))
    if (blocks != 0)
      log(log_level::info, "a purge that this node missed took {} blocks from {}", blocks, name);
  settle(now);
}

purge_counts leader_state::remove_purged(std::span<const purge_record> purges) {
  purge_counts counts{{config_.tier_name}};
  for (const auto block : index_.find_purged(purges)) {
    counts[0].blocks += index_.state(block) == block_state::whole ? 1 : 0;
    index_.remove(block);
  }
  for (auto& tier : tiers_)
    counts.push_back({tier.name(), tier.purge(purges)});
  queue_may_move_ = true;
  return counts;
}

/// Whether a purge has hit this store since its first round.
bool leader_state::was_purged(const request& wanted) const {
  const auto since = wanted.round == call_round::first ? 0 : purges_ - wanted.purges;
  return since > last_purges_.size() ||
         std::any_of(last_purges_.begin(),
                     last_purges_.begin() + static_cast<std::ptrdiff_t>(since),
                     [&wanted](const auto& filter) { return matches(filter, wanted.space); });
}

void leader_state::begin_stop(time_point now) {
  if (std::exchange(stopping_, true))
    return;
  const auto stopping = fail(errc::peer_lost, "the node is stopping");
  for (const auto& store : std::exchange(stores_, {}))
    refuse(store.client, store.call, stopping);
  for (auto& load : loads_)
    load.deadline = now;
  for (auto& tier : tiers_) {
    tier.admit_everything();
    if (const auto unwritten = tier.stats().unwritten_blocks; unwritten != 0)
      log(log_level::info, "writing {} blocks to the {} tier", unwritten, tier.name());
  }
  begin_flush(true, {.done = [](const status& outcome) {
                if (!outcome)
                  log(log_level::warning, "not all blocks were saved: {}", outcome.error().message);
              }});
  settle(now);
}

void leader_state::begin_flush(bool writes, pending_flush flush) {
  for (auto& tier : tiers_)
    flush.numbers.push_back(tier.begin_flush(writes));
  flushes_.push_back(std::move(flush));
}

void leader_state::end_flushes() {
  flushes_.remove_if([this](const pending_flush& flush) {
    status first_failure;
    for (std::size_t at = 0; at < tiers_.size() && flush.done; ++at) {
      const auto outcome = tiers_[at].flush_outcome(flush.numbers[at]);
      if (!outcome)
        return false;
      first_failure = first_failure ? *outcome : first_failure;
    }
    for (std::size_t at = 0; at < tiers_.size(); ++at)
      tiers_[at].end_flush(flush.numbers[at]);
    if (flush.done)
      flush.done(first_failure);
    return true;
  });
}

wall_time leader_state::expiry_cutoff() const {
  return config_.wall_clock() - std::chrono::ceil<std::chrono::milliseconds>(config_.ttl);
}

void leader_state::expire(std::span<const block_key> keys) {
  if (config_.ttl == duration{})
    return;
  const auto cutoff = expiry_cutoff();
  const auto has_expired = [cutoff](const prefix_index& index, const block_key& key) {
    const auto block = index.find(key);
    return block != no_block && index.written_at(block) <= cutoff;
  };
  for (const auto& key : keys) {
    for (auto& tier : tiers_)
      if (has_expired(tier.index(), key))
        tier.remove(key);
    if (has_expired(index_, key))
      index_.remove(index_.find(key));
  }
}

void leader_state::sweep(time_point now) {
  if (config_.ttl == duration{})
    return;
  if (sweep_at_ == never && index_.indexed_blocks() != 0)
    sweep_at_ = deadline_after(now, config_.ttl);
  if (now < sweep_at_)
    return;
  const auto cutoff = expiry_cutoff();
  auto oldest = wall_time::max();
  index_.each_block([&](block_id block) {
    if (const auto written_at = index_.written_at(block); written_at <= cutoff)
      index_.remove(block);
    else
      oldest = std::min(oldest, written_at);
  });
  for (auto& tier : tiers_)
    oldest = std::min(oldest, tier.expire(cutoff));
  queue_may_move_ = true;
  if (oldest == wall_time::max()) {
    sweep_at_ = never;
    return;
  }
  // A stored time may lie far ahead, if the clock was set back.
  const auto due =
      std::min(oldest - cutoff, std::chrono::ceil<std::chrono::milliseconds>(config_.ttl));
  sweep_at_ = deadline_after(
      now, std::max<duration>({due, config_.ttl / sweeps_per_ttl, min_sweep_interval}));
}

} // namespace towpath::kv
