#pragma once

#include <towpath/messages/leader_actor.hpp>
#include <towpath/node/cluster/join_target.hpp>
#include <towpath/node/expert_service.hpp>

namespace towpath {

/// A node's membership actor, and the I/O actor of its channels to the others.
struct cluster_service {
  cluster_actor actor;
  transport_actor io;

  /// Has other hosts take over the node's experts.
  void begin_drain() const;
};

/// The node's other actors.
struct cluster_neighbours {
  leader_actor leader;
  expert_service experts;
  std::function<void(control::call)> gateway;
};

/// All that can fail about joining, done before any actor exists.
struct prepared_cluster {
  expert_settings experts;
  node_environment world;
  join_target target;
  std::shared_ptr<transport> path;
  purge_keeper purges;

  static result<prepared_cluster> create(const node_config& config, const node_environment& world);

  cluster_service spawn(caf::actor_system& system, cluster_neighbours neighbours) &&;
};

} // namespace towpath
