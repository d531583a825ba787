#pragma once

#include <towpath/simulator/simulation.hpp>

namespace towpath::simulator {

/// Runs `scenario` in a new simulation for each of the seeds 1 to `count`. The first failure names
/// its seed, ends with the last lines of its trace, and gives the command that replays it.
///
/// `TOWPATH_SEED=N` runs that seed alone, and `TOWPATH_SEEDS=N` replaces `count`.
status for_each_seed(std::uint64_t count, const std::function<status(simulation&)>& scenario);

/// The same for the seeds from `first` on, until `time` has passed on the real clock. Returns the
/// last seed that it ran.
result<std::uint64_t> for_seeds_during(duration time, std::uint64_t first,
                                       const std::function<status(simulation&)>& scenario);

} // namespace towpath::simulator
