#include <towpath/kv/leader/expiry.hpp>

#include <algorithm>

namespace towpath::kv {

// A sweep visits every block, and only frees space, so it can be rare.
constexpr int sweeps_per_ttl = 16;
constexpr duration min_sweep_interval = std::chrono::seconds{1};

wall_time expiry::cutoff() const {
  return config_.wall_clock() - std::chrono::ceil<std::chrono::milliseconds>(config_.ttl);
}

void expiry::check(std::span<const block_key> keys) {
  if (config_.ttl == duration{})
    return;
  const auto until = cutoff();
  for (std::size_t tier = 0; tier < tiers_.count(); ++tier) {
    const auto& index = tiers_.index_of(tier);
    for (const auto block : index.find_all(keys))
      if (block != no_block && index.written_at(block) <= until)
        tiers_.remove_block(tier, block, miss_reason::expired);
  }
}

void expiry::sweep_soon() {
  if (config_.ttl == duration{})
    return;
  if (cursor_ == 0)
    sweep_at_ = {};
  else
    sweeps_again_ = true;
}

void expiry::plan(time_point now) {
  if (config_.ttl != duration{} && sweep_at_ == never && tiers_.memory().indexed_blocks() != 0)
    sweep_at_ = deadline_after(now, config_.ttl);
}

void expiry::sweep(time_point now) {
  if (now < sweep_at_)
    return;
  const auto until = cutoff();
  const bool has_ended = tiers_.scan(cursor_, config_.slice, [&](std::size_t tier, block_id block) {
    if (const auto written_at = tiers_.index_of(tier).written_at(block); written_at <= until)
      tiers_.remove_block(tier, block, miss_reason::expired);
    else
      oldest_ = std::min(oldest_, written_at);
  });
  sweep_at_ = now;
  if (!has_ended)
    return;
  cursor_ = 0;
  const auto oldest = std::exchange(oldest_, wall_time::max());
  if (std::exchange(sweeps_again_, false))
    return;
  if (oldest == wall_time::max()) {
    sweep_at_ = never;
    return;
  }
  // A stored time may lie far ahead, if the clock was set back.
  const auto due =
      std::min(oldest - until, std::chrono::ceil<std::chrono::milliseconds>(config_.ttl));
  sweep_at_ = deadline_after(
      now, std::max<duration>({due, config_.ttl / sweeps_per_ttl, min_sweep_interval}));
}

} // namespace towpath::kv
