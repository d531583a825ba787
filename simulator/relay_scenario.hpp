#pragma once

#include <towpath/simulator/simulation.hpp>

namespace towpath::simulator {

struct relay_scenario_counts {
  std::size_t verified_gets = 0;
  std::size_t failures = 0;
  /// Gets that claimed a put's slot in shared memory, and ended it as received.
  std::size_t slot_gets = 0;
};

/// Has the production relay actors of several stages put, get, cancel and clean up at random, while
/// processes freeze and die and links break. It checks after every step that operations end by
/// their deadlines, that ended means untouched, and that a get that succeeds has the right bytes.
/// In the end every credit must be back, and a sender that freezes with many gets under way must
/// not fail a get from another. With `with_gpus`, most tensors are on a simulated GPU.
result<relay_scenario_counts> run_relay_scenario(simulation& run, bool with_gpus = false);

} // namespace towpath::simulator
