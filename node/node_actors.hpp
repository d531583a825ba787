#pragma once

#include <towpath/kv/leader/leader.hpp>
#include <towpath/kv/tiers/tier.hpp>
#include <towpath/node/cluster/cluster_service.hpp>
#include <towpath/node/slow_tiers.hpp>
#include <towpath/transports/io_actor.hpp>

#include <caf/actor.hpp>

#include <mutex>

namespace towpath {

/// What a node takes from the world. The simulator replaces all of it.
struct node_environment {
  transport_factory make_transport;
  std::function<std::shared_ptr<executor>(unsigned threads)> make_executor;
  event_delivery delivery = event_delivery::inline_on_poller;
  incarnation id{};
  std::function<wall_time()> wall_clock;
  medium_opener open_medium;
  /// Nothing for a node with no control port, which has shm alone and joins no cluster.
  std::optional<network_identity> network;
  std::shared_ptr<life_cycle> life = std::make_shared<life_cycle>();

  static node_environment real();
};

/// A running node. Destroying it asks the actors to stop.
struct node_actors {
  /// The gateway that is running now. It changes when the supervisor restarts it.
  class gateway_slot {
  public:
    gateway_actor get() const;
    void set(gateway_actor fresh);

  private:
    mutable std::mutex mutex_;
    gateway_actor current_;
  };

  node_actors() = default;
  node_actors(const node_actors&) = delete;
  node_actors& operator=(const node_actors&) = delete;
  ~node_actors();

  caf::actor supervisor;
  transport_actor io;
  leader_actor leader;
  tier_actor tier;
  expert_service experts;
  cluster_service cluster;
  std::vector<kv::storage_actor> slow_tiers;
  std::shared_ptr<gateway_slot> gateway = std::make_shared<gateway_slot>();
  /// Only the simulator may look at these, between steps.
  std::weak_ptr<const kv::leader_state> leader_state;
  std::weak_ptr<arena> memory;
};

/// `address` is what the node reports as its own.
result<std::shared_ptr<node_actors>>
spawn_node_actors(caf::actor_system& system, const node_config& config, const std::string& address,
                  const node_environment& environment,
                  std::function<void(const error&)> on_failure);

} // namespace towpath
