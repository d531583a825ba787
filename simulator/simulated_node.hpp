#pragma once

#include <towpath/kv/kv_client_actor.hpp>
#include <towpath/messages/credit_pool_actor.hpp>
#include <towpath/node/node_config.hpp>
#include <towpath/simulator/simulation.hpp>

namespace towpath::simulator {

class simulated_network;

/// As `experts.checkpoint` of a simulated node, this stands for a tiny model with random weights: 2
/// layers of 6 experts, with a hidden size of 24. Any other is read from its folder.
inline constexpr const char* random_checkpoint = "random";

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
  /// Its disk and S3 tiers are simulated, and touch no file or network.
  static result<simulated_node> spawn(simulation& run, const node_config& config);

  /// Starts a client in a process of its own.
  result<simulated_client> connect(kv_model model, kv_rank rank = {});

  /// As `local_node::share_credit_pool`. Assign the pool to the node's process.
  void share_credit_pool(std::string name, credit_pool_actor pool) const;

  process_id process() const;

  /// False once a failure has stopped the node.
  bool alive() const;

  /// The leases that it now holds for clients.
  std::size_t leases() const;

  /// Kills one of the node's actors, picked by the seed, as a bug would.
  void crash_an_actor();

  /// Flips one bit of the node's memory, and one of each simulated file, picked by the seed.
  void flip_a_bit();

  /// Has one of its slow tiers answer nothing for `time`.
  void stall_a_tier(duration time);

  /// Has the members take its blocks, as a SIGTERM does first, and then calls `done` unless the
  /// node has died. It serves on, but takes no blocks from them any more.
  void hand_over(duration timeout, std::function<void()> done);

  /// Kills the node, and starts another on what its slow tiers hold. A loss of power also undoes
  /// some of the writes that were not flushed.
  result<simulated_node> restart(bool power_lost);

  // Internal.
  static result<simulated_node> spawn(std::shared_ptr<simulated_network> network, simulation& run,
                                      const node_config& config);
  struct parts;
  parts& internals() const { return *parts_; }

private:
  std::shared_ptr<parts> parts_;
};

} // namespace towpath::simulator
