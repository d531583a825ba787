#pragma once

#include <towpath/simulator/cluster_scenario.hpp>
#include <towpath/simulator/simulated_cluster.hpp>

namespace towpath::simulator {

/// Holds a flush and a purge to their word, on a healthy cluster whose nodes have disks.
///
/// Two tenants store more than a node's memory holds, while its tiers may stall and its clock may
/// jump. Once a flush has succeeded, the node loses its power, and one tenant is purged before or
/// after that. The node must come back with all blocks of the other, and with none of that one.
status check_durability(simulation& run, simulated_cluster cluster,
                        cluster_scenario_counts& counts);

} // namespace towpath::simulator
