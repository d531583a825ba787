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
  const auto has_expired = [until = cutoff()](const prefix_index& index, const block_key& key) {
    const auto block = index.find(key);
    return block != no_block && index.written_at(block) <= until;
  };
  auto& memory = tiers_.memory();
  for (const auto& key : keys) {
    for (auto& tier : tiers_.slow())
      if (has_expired(tier.index(), key))
        tier.remove(key);
    if (has_expired(memory, key))
      memory.remove(memory.find(key));
  }
}

void expiry::sweep(time_point now) {
  if (config_.ttl == duration{})
    return;
  auto& memory = tiers_.memory();
  if (sweep_at_ == never && memory.indexed_blocks() != 0)
    sweep_at_ = deadline_after(now, config_.ttl);
  if (now < sweep_at_)
    return;
  const auto until = cutoff();
  auto oldest = wall_time::max();
  const auto expire = [&](const prefix_index& index, const auto& remove) {
    index.each_block([&](block_id block) {
      if (const auto written_at = index.written_at(block); written_at <= until)
        remove(block);
      else
        oldest = std::min(oldest, written_at);
    });
  };
  expire(memory, [&memory](block_id block) { memory.remove(block); });
  for (auto& tier : tiers_.slow())
    expire(tier.index(), [&tier](block_id block) { tier.remove_block(block); });
  tiers_.signal_room();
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
