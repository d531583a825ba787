#pragma once

#include <towpath/kv/leader/tier_stack.hpp>

namespace towpath::kv {

/// Removes the blocks that are older than the node's TTL, if it has one.
class expiry {
public:
  expiry(const leader_config& config, tier_stack& tiers) : config_(config), tiers_(tiers) {}

  /// Runs before each call, so that no call finds an expired block.
  void check(std::span<const block_key> keys);

  /// A tier has listed blocks of unknown age.
  void sweep_soon();

  /// Sets the time of the next sweep, once there are blocks.
  void plan(time_point now);

  /// Frees the space of expired blocks in one slice of the tiers, if that is due.
  void sweep(time_point now);
  time_point next_wakeup() const { return sweep_at_; }

private:
  wall_time cutoff() const;

  const leader_config& config_;
  tier_stack& tiers_;
  time_point sweep_at_ = never;
  /// Where the sweep under way is, and the oldest block that it has left.
  std::uint64_t cursor_ = 0;
  wall_time oldest_ = wall_time::max();
  bool sweeps_again_ = false;
};

} // namespace towpath::kv
