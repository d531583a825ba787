#pragma once

#include <towpath/node/node_actors.hpp>
#include <towpath/simulator/simulated_network.hpp>
#include <towpath/simulator/simulated_node.hpp>
#include <towpath/simulator/simulated_storage.hpp>

namespace towpath::simulator {

struct simulated_node::parts {
  simulation& run;
  node_config config;
  std::shared_ptr<simulated_network> network;
  std::shared_ptr<simulated_storage> storage;
  process_id process;
  /// The executors of the slow tiers, which can hang while the node runs.
  std::vector<process_id> devices;
  std::shared_ptr<node_actors> actors;
  std::vector<process_id> clients;
  std::optional<time_point> crashed_at;
  bool failure_reported = false;

  /// Null once the leader has ended.
  std::shared_ptr<const kv::leader_state> leader() const;

  status check_leaks() const;
  status check_bounds() const;
  status check_supervision() const;
};

} // namespace towpath::simulator
