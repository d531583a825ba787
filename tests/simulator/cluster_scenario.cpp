// Usage: cluster_scenario TIME [FIRST_SEED]
// Runs the cluster scenario on one seed after another for that long, or until one fails.

#include <towpath/core/fail.hpp>
#include <towpath/core/log_level.hpp>
#include <towpath/core/units.hpp>
#include <towpath/simulator/cluster_scenario.hpp>
#include <towpath/simulator/seeds.hpp>

#include <map>

namespace {

using namespace towpath;
using namespace towpath::simulator;

status run_seeds(duration time, std::uint64_t first) {
  std::map<std::string_view, std::size_t> met;
  const auto play = [&met](simulation& run) -> status {
    TOWPATH_TRY(counts, run_cluster_scenario(run));
    met["verified blocks"] += counts.kv.verified_blocks;
    met["verified expert calls"] += counts.verified_expert_calls;
    met["timeouts"] += counts.kv.timeouts;
    met["restarts"] += counts.restarts;
    met["partitions"] += counts.partitions;
    met["rogue frames"] += counts.rogue_frames;
    met["loads after a purge"] += counts.loads_after_a_purge;
    met["calls beside a fault"] += counts.calls_beside_a_fault;
    met["shared blocks"] += counts.shared_blocks;
    met["purged blocks"] += counts.purged_blocks;
    met["durable blocks"] += counts.durable_blocks;
    met["placed blocks"] += counts.placed_blocks;
    met["clock jumps"] += counts.clock_jumps;
    met["losses that a flush reported"] += counts.reported_losses;
    return {};
  };
  TOWPATH_TRY(last, for_seeds_during(time, first, play));
  fmt::print("seeds {} to {} kept every promise\n", first, last);
  for (const auto& [what, count] : met) {
    fmt::print("{} {}\n", count, what);
    if (count == 0 && last >= first + 40)
      return fail(errc::internal, "the scenario came across no {}", what);
  }
  return {};
}

status run_program(std::span<char*> arguments) {
  if (arguments.size() < 2)
    return fail(errc::invalid_argument, "usage: cluster_scenario TIME [FIRST_SEED]");
  TOWPATH_TRY(time, parse_duration(arguments[1]));
  TOWPATH_TRY(first, parse_count(arguments.size() > 2 ? arguments[2] : "1", 1, UINT32_MAX));
  return run_seeds(time, first);
}

} // namespace

int main(int count, char** arguments) {
  set_log_level(log_level::off);
  const auto outcome = run_program({arguments, static_cast<std::size_t>(count)});
  if (!outcome)
    fmt::print("{}\n", outcome.error().message);
  return outcome ? 0 : 1;
}
