#pragma once

#include <towpath/kv/leader/tier_stack.hpp>

namespace towpath::kv {

/// Notices when the wall clock is set back, and moves the blocks' times back with it. They would
/// otherwise lie in the future, where neither the TTL nor a missed purge reaches them.
class clock_watch {
public:
  clock_watch(const leader_config& config, tier_stack& tiers) : config_(config), tiers_(tiers) {}

  /// Returns whether the clock has gone back since the last call.
  bool look(time_point now);

  /// How far it has gone back since this was last asked.
  std::chrono::milliseconds take_steps() { return std::exchange(steps_, {}); }

private:
  const leader_config& config_;
  tier_stack& tiers_;
  wall_time last_reading_ = wall_time::min();
  time_point read_at_;
  std::chrono::milliseconds steps_{};
};

} // namespace towpath::kv
