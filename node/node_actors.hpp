#pragma once

#include <towpath/actors/actor_mailbox.hpp>
#include <towpath/kv/leader/leader.hpp>
#include <towpath/kv/tiers/memory/memory_tier.hpp>
#include <towpath/node/cluster/cluster_service.hpp>
#include <towpath/node/credit_service.hpp>
#include <towpath/transports/io_actor.hpp>

#include <caf/actor.hpp>

namespace towpath {

/// A running node. Destroying it asks the actors to stop.
struct node_actors {
  node_actors() = default;
  node_actors(const node_actors&) = delete;
  node_actors& operator=(const node_actors&) = delete;
  ~node_actors();

  /// What is behind the node's control port. It may outlive the node.
  control::handler handler() const;

  caf::actor supervisor;
  transport_actor io;
  leader_actor leader;
  tier_actor tier;
  expert_service experts;
  cluster_service cluster;
  std::vector<kv::storage_actor> slow_tiers;
  /// It leads to another actor once the supervisor has restarted the gateway.
  std::shared_ptr<actor_mailbox> gateway = std::make_shared<actor_mailbox>();
  std::shared_ptr<actor_mailbox> credits = std::make_shared<actor_mailbox>();
  /// Only the simulator may look at these, between steps.
  std::weak_ptr<const kv::leader_state> leader_state;
  std::weak_ptr<arena> memory;
};

/// Whether it has settings that only a node with a control port can honour.
bool needs_network(const node_config& config);

/// `address` is what the node reports as its own.
result<std::shared_ptr<node_actors>>
spawn_node_actors(caf::actor_system& system, const node_config& config, const std::string& address,
                  const node_environment& environment,
                  std::function<void(const error&)> on_failure);

} // namespace towpath
