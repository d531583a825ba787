#pragma once

#include <towpath/simulator/kv_scenario.hpp>

namespace towpath::simulator {

/// What a scenario came across, so that a test can tell that it was worth running.
struct cluster_scenario_counts {
  kv_scenario_counts kv;
  std::size_t verified_expert_calls = 0;
  std::size_t restarts = 0;
  std::size_t partitions = 0;
  /// What the promises of being closed, of true reports and of local harm were checked on.
  std::size_t rogue_frames = 0;
  std::size_t loads_after_a_purge = 0;
  std::size_t calls_beside_a_fault = 0;
  /// Blocks that every node found once the cluster had healed, and then had lost to a purge.
  std::size_t shared_blocks = 0;
  std::size_t purged_blocks = 0;
  /// Blocks that outlived a crash as a flush had promised, and flushes that reported a loss.
  std::size_t durable_blocks = 0;
  std::size_t reported_losses = 0;
  std::size_t clock_jumps = 0;
  /// Blocks that nodes took over from each other.
  std::size_t placed_blocks = 0;
};

/// Runs the shipped KV clients, and often an expert router, against a cluster of two to six nodes.
/// Messages are late or lost, the network splits, and nodes join, freeze, stop, crash and restart,
/// and their clocks jump, all at rates that the seed draws. Every promise is checked after every
/// step.
///
/// Then the faults end, and the cluster must converge: all nodes are members again, no lease is
/// left, every node finds exactly the blocks that any holds, every expert is served, and a purge
/// also reaches the nodes that were away for it. Last, what a flush has covered must outlive a
/// crash and the purge of another tenant.
result<cluster_scenario_counts> run_cluster_scenario(simulation& run);

} // namespace towpath::simulator
