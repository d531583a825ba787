#include <towpath/kv/leader/purges.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>

#include <algorithm>
#include <array>

namespace towpath::kv {
namespace {

constexpr std::size_t remembered_purges = 64;

// By then every member has applied a purge too, or is no member any more.
constexpr duration longest_spread = std::chrono::minutes{10};
// Twice what the cluster's list keeps, all of which a new node applies at once.
constexpr std::size_t max_applied = 8000;

// Removing a block costs about as much as looking at this many rows.
constexpr std::size_t rows_per_removal = 16;

} // namespace

void purges::begin(const purge_filter& filter, callback done, time_point now) {
  ++count_;
  recent_.push_front(filter);
  recent_.resize(std::min(recent_.size(), remembered_purges));
  sweeping_.push_back({filter, doom(std::array{purge_record{filter}}, now), std::move(done)});
}

void purges::catch_up(const missed_purges& missed, time_point now) {
  if (missed.empty())
    return;
  auto records = missed.repeated;
  records.insert(records.end(), missed.fresh.begin(), missed.fresh.end());
  auto names = doom(records, now);
  if (missed_.empty())
    for (auto& each : names)
      missed_.push_back({std::move(each.name)});
  auto& memory = tiers_.memory();
  const std::array unknown{purge_record{{}, missed.unknown_until.value_or(wall_time::min())}};
  if (missed.unknown_until)
    memory.begin_purges(unknown);
  for (std::size_t at = 0; at < tiers_.slow().size(); ++at) {
    auto& tier = tiers_.slow()[at];
    for (const auto& key : tier.purge_undated(missed.fresh)) {
      tiers_.remove_block(0, memory.find(key), miss_reason::purged);
      ++missed_[at + 1].blocks;
    }
    if (missed.unknown_until && tier.source() == kv_source::disk)
      tier.purge(unknown);
  }
}

purge_counts purges::doom(std::span<const purge_record> records, time_point now) {
  const auto wall_now = config_.wall_clock();
  for (const auto& [filter, made_at] : records) {
    const auto age = wall_now - std::clamp(made_at, wall_now - std::chrono::days{365}, wall_now);
    applied_.push_front({filter, now - age, now});
  }
  while (applied_.size() > max_applied ||
         (!applied_.empty() && now > applied_.back().applied + longest_spread))
    applied_.pop_back();
  is_sweeping_ = true;
  purge_counts counts{{tiers_.memory_name(), tiers_.memory().begin_purges(records)}};
  for (auto& tier : tiers_.slow())
    counts.push_back({tier.name(), tier.purge(records)});
  return counts;
}

void purges::remove(std::size_t tier, block_id block) {
  if (!missed_.empty() && tiers_.index_of(tier).state(block) == block_state::whole)
    ++missed_[tier].blocks;
  tiers_.remove_block(tier, block, miss_reason::purged);
}

void purges::check(std::span<const block_key> keys) {
  for (std::size_t tier = 0; is_sweeping_ && tier < tiers_.count(); ++tier)
    for (const auto block : tiers_.index_of(tier).find_all(keys))
      if (tiers_.index_of(tier).is_doomed(block))
        remove(tier, block);
}

void purges::sweep() {
  if (is_sweeping_ && sweep_slice())
    end_sweep();
}

/// Returns whether no doomed block is left.
bool purges::sweep_slice() {
  auto rows = config_.slice * rows_per_removal;
  for (std::size_t tier = 0; tier < tiers_.count(); ++tier) {
    auto& index = tiers_.index_of(tier);
    for (auto block = index.next_doomed(rows); block != no_block; block = index.next_doomed(rows)) {
      remove(tier, block);
      rows -= std::min(rows, rows_per_removal);
    }
    if (!index.has_swept())
      return false;
  }
  return true;
}

void purges::end_sweep() {
  is_sweeping_ = false;
  for (std::size_t tier = 0; tier < tiers_.count(); ++tier)
    tiers_.index_of(tier).end_purges();
  for (const auto& [name, blocks] : std::exchange(missed_, {}))
    if (blocks != 0)
      log(log_level::info, "a purge that this node missed took {} blocks from {}", blocks, name);
  for (auto& each : std::exchange(sweeping_, {}))
    flushes_.begin(
        each.filter, [done = std::move(each.done), counts = std::move(each.counts)](
                         const status& outcome, std::span<const std::uint64_t> others) mutable {
          if (!outcome)
            return done(fail(outcome.error().code,
                             "{}; the blocks are hidden, but purge again once it is back",
                             outcome.error().message));
          for (std::size_t at = 0; at < others.size(); ++at)
            counts[at + 1].blocks += others[at];
          done(counts);
        });
}

bool purges::has_hit(const allocate_request& wanted) const {
  const auto since = wanted.round == call_round::first ? 0 : count_ - wanted.purges;
  const auto takes = [&wanted](const purge_filter& filter) {
    return matches(filter, wanted.space);
  };
  return since > recent_.size() ||
         std::any_of(recent_.begin(), recent_.begin() + static_cast<std::ptrdiff_t>(since),
                     takes) ||
         std::ranges::any_of(sweeping_, takes, &waiting_purge::filter);
}

time_point purges::last_purge_of(const block_space& space) const {
  auto last = time_point::min();
  for (const auto& each : applied_)
    last = matches(each.filter, space) ? std::max(last, each.made) : last;
  return last;
}

} // namespace towpath::kv
