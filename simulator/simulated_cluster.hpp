#pragma once

#include <towpath/simulator/simulated_node.hpp>
#include <towpath/simulator/simulated_process.hpp>

namespace towpath::simulator {

/// Nodes that find each other over a simulated network, with the production membership, directory,
/// placement, gateways and purges. Each is checked after every step, as a `simulated_node` is.
/// Copies stand for the same cluster.
class simulated_cluster {
public:
  /// Starts `nodes` nodes, which may be none, and does not wait for them to join. The cluster sets
  /// `listen` and `cluster` in their `config`.
  static result<simulated_cluster> spawn(simulation& run, std::size_t nodes,
                                         const node_config& config = {.memory = 65536});

  /// Starts one more, and returns its index.
  result<std::size_t> add_node(node_config config);

  /// A process for your own actors, and for the clients and relays that they use.
  simulated_process add_process();

  std::size_t size() const;
  /// Its present run. To crash or freeze it, give its `process()` to the simulation.
  simulated_node node(std::size_t index) const;
  std::string address(std::size_t index) const;
  /// Those of all nodes, with commas between.
  std::string addresses() const;

  /// As `simulated_node::restart`, at the same address.
  status restart(std::size_t index, bool power_lost = false);

  /// Cuts these processes off from all others, in place of any earlier cut.
  void partition(const std::vector<process_id>& side);
  void heal() { partition({}); }

  /// Whether every node that is alive is ready, and has all the others as its members.
  bool has_converged() const;

  // Internal.
  simulated_network& network() const;

private:
  struct parts;

  std::shared_ptr<parts> parts_;
};

} // namespace towpath::simulator
