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
  void sweep_soon() { sweep_at_ = config_.ttl != duration{} ? time_point{} : never; }

  /// Frees the space of expired blocks, if a sweep is due.
  void sweep(time_point now);
  time_point next_wakeup() const { return sweep_at_; }

private:
  wall_time cutoff() const;

  const leader_config& config_;
  tier_stack& tiers_;
  time_point sweep_at_ = never;
};

} // namespace towpath::kv
