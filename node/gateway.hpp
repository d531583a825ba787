#pragma once

#include <towpath/messages/gateway_actor.hpp>
#include <towpath/node/cluster/cluster_service.hpp>
#include <towpath/node/status/status_document.hpp>

#include <map>

namespace towpath {

/// What a node's gateway speaks for.
struct node_services {
  node_identity identity;
  leader_actor leader;
  std::map<std::string, transport_actor> paths;
  expert_service experts;
  /// Whether the cluster decides which experts it has.
  bool experts_are_placed = false;
  /// Null for a node with no control port.
  cluster_service cluster;
  std::shared_ptr<const life_cycle> life;
  std::function<wall_time()> wall_clock;
  /// As in `network_identity`.
  std::function<std::string(std::string_view)> tenant_digest;
};

/// Starts the actor that answers the control port. It has no state, so it can be restarted.
gateway_actor spawn_gateway(caf::actor_system& system, const node_services& node);

} // namespace towpath
