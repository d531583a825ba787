#pragma once

#include <towpath/kv/leader/placement/handovers.hpp>

#include <queue>

namespace towpath::kv {

/// Hands the blocks in memory over to the members before the node stops, the chains that its policy
/// values most first. They fill the members' free room, and then displace only colder blocks.
///
/// The node serves on meanwhile, so a few passes follow the first, for what has been stored or
/// refused since.
class evacuation {
public:
  evacuation(const leader_config& config, tier_stack& tiers, neighbours& members, handovers& offers)
      : config_(config), tiers_(tiers), members_(members), offers_(offers) {}

  /// Calls `done` once nothing more can be handed over, or at `deadline`.
  void begin(time_point deadline, std::function<void()> done, time_point now);

  void advance(time_point now);
  time_point next_wakeup() const;

private:
  struct target {
    neighbour* to = nullptr;
    std::uint64_t max_bytes = 0;
    std::uint32_t bar_ms = UINT32_MAX;
  };

  bool is_left(block_id block) const;
  void mark(block_id block, bool is_offered);
  void begin_pass();
  void find_leaves();
  bool next_chain();
  target choose_target(block_id block, time_point now);
  bool offer_some(time_point now);
  void end(time_point now);

  const leader_config& config_;
  tier_stack& tiers_;
  neighbours& members_;
  handovers& offers_;
  std::vector<std::function<void()>> waiting_;
  time_point began_;
  time_point deadline_ = never;
  /// `never` while it waits for a member's answer.
  time_point step_at_ = never;
  int passes_ = 0;
  block_id scan_at_ = no_block;
  /// With their ranks.
  std::priority_queue<std::pair<std::uint64_t, block_id>,
                      std::deque<std::pair<std::uint64_t, block_id>>>
      leaves_;
  /// What is left of the chain in hand, with its first block last.
  std::vector<block_id> chain_;
  /// For each block that has been offered, some bits of its key, since its id may be used again.
  flat_table<std::uint32_t> offered_;
  /// These three count blocks.
  std::uint64_t under_way_ = 0;
  std::uint64_t offered_in_pass_ = 0;
  std::uint64_t taken_ = 0;
};

} // namespace towpath::kv
