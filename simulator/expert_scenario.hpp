#pragma once

#include <towpath/simulator/simulation.hpp>

namespace towpath::simulator {

struct expert_scenario_counts {
  std::size_t verified_calls = 0;
  std::size_t timeouts = 0;
  std::size_t retries = 0;
  std::size_t hedges = 0;
};

/// Sends random calls to a router's actor, and cancels some. Its hosts freeze, die, come back, and
/// load and unload, beside one that has other weights. One replica of each expert always lives. It
/// checks that every call ends by its deadline, that none with time enough fails, that every result
/// has the bits of a computation in one process, and that nothing writes to it after the reply.
result<expert_scenario_counts> run_expert_scenario(simulation& run);

} // namespace towpath::simulator
