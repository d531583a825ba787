#pragma once

#include <towpath/kv/kv_client_actor.hpp>
#include <towpath/node/node_config.hpp>
#include <towpath/simulator/simulation.hpp>

namespace towpath::simulator {

class simulated_network;

struct simulated_client {
  kv_client_actor actor;
  /// Assign the actors that use the client to this, to freeze and kill them with it.
  process_id process{};
};

/// A node's production actors inside a simulation, on a simulated network. After every step it
/// checks that nothing leaks, that the node stays within its bounds, and that it is never half
/// alive.
class simulated_node {
public:
  /// The node lives as long as `run`. Its memory is real, so keep it small.
  static result<simulated_node> spawn(simulation& run, const node_config& config);

  /// Starts a client in a process of its own.
  result<simulated_client> connect(kv_model model, kv_rank rank = {});

  process_id process() const;

  /// False once a failure has stopped the node.
  bool alive() const;

  /// The leases that it now holds for clients.
  std::size_t leases() const;

  /// Kills one of the node's actors, picked by the seed, as a bug would.
  void crash_an_actor();

  /// Flips one bit of the node's memory, picked by the seed.
  void flip_a_bit();

  // Internal.
  static result<simulated_node> spawn(std::shared_ptr<simulated_network> network, simulation& run,
                                      const node_config& config);
  struct parts;
  parts& internals() const { return *parts_; }

private:
  std::shared_ptr<parts> parts_;
};

} // namespace towpath::simulator
