#pragma once

#include <towpath/kv/leader/placement/handovers.hpp>

namespace towpath::kv {

/// Passes what a full node would evict to a member that has room, or whose blocks are much colder.
/// It works a little ahead of the stores, so that they seldom wait for it.
class overflow {
public:
  /// For a store, and for a member that does not answer. After that, blocks are evicted.
  static constexpr duration longest_wait = std::chrono::milliseconds{500};

  overflow(tier_stack& tiers, neighbours& members, handovers& offers)
      : tiers_(tiers), members_(members), offers_(offers) {}

  bool has_members() const { return !members_.all().empty(); }
  void set_time(time_point now) { now_ = now; }

  /// Whether a store that needs `bytes` should wait, since blocks are on their way out to make
  /// room.
  bool frees(std::uint64_t bytes);

  /// After a store has taken room.
  void keep_headroom();

  /// For a node that hands all of its blocks over anyway.
  void stop() { has_stopped_ = true; }

private:
  struct target {
    neighbour* to = nullptr;
    std::uint64_t max_bytes = 0;
    /// Blocks that have been idle for longer are not worth what they would displace.
    duration max_idle = duration::max();
    std::uint32_t bar_ms = UINT32_MAX;
  };

  void pass_until_free(std::uint64_t bytes);
  std::optional<target> choose_target(std::uint64_t block_bytes);
  std::vector<block_id> take_coldest(const target& chosen, std::uint64_t bytes);
  bool is_worth_passing(block_id block, const target& chosen) const;
  std::uint64_t leaving_bytes() const;

  tier_stack& tiers_;
  neighbours& members_;
  handovers& offers_;
  time_point now_;
  /// By link, the bytes that will be free once that member has them.
  std::map<channel_id, std::uint64_t> leaving_;
  /// Kept for a millisecond, since each store of a full node asks for it.
  std::pair<time_point, std::uint32_t> own_idle_{time_point::min(), 0};
  bool has_stopped_ = false;
};

} // namespace towpath::kv
