#pragma once

#include <towpath/simulator/simulated_node.hpp>

namespace towpath::simulator {

/// What a scenario came across, so that a test can tell that it was worth running.
struct kv_scenario_counts {
  std::size_t verified_blocks = 0;
  std::size_t stored_blocks = 0;
  std::size_t promoted_blocks = 0;
  std::size_t damaged_blocks = 0;
  std::size_t flushes = 0;
  std::size_t timeouts = 0;
  std::size_t cancellations = 0;
  std::size_t other_errors = 0;
};

/// A node that is small enough for the scenario's clients to fight over, often with slow tiers.
node_config kv_scenario_config(simulation& run);

/// Has clients of several models and ranks make random calls on `node`, while processes freeze and
/// die, bits flip, tiers stall, writes tear, and a rogue peer sends garbage. Beside the node's own
/// checks, it checks after every step that operations end once and by their deadlines, that ended
/// means untouched, and that loads give the right bytes or none. In the end no lease may be left.
/// With `with_gpus`, most tensors are on a simulated GPU.
result<kv_scenario_counts> run_kv_scenario(simulation& run, simulated_node& node,
                                           bool with_gpus = false);

} // namespace towpath::simulator
