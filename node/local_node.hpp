#pragma once

#include <towpath/kv/kv_client_actor.hpp>
#include <towpath/node/node_config.hpp>

#include <caf/actor.hpp>

#include <functional>
#include <memory>

namespace towpath {

struct node_actors;

/// A node's actors, running in a CAF system of the caller's. The system needs no modules or
/// settings for them. Destroying this stops them and their clients, once what is only in memory has
/// been written out.
class local_node {
public:
  /// `on_failure` runs on an actor's thread, after a failure has stopped the node. Without it, the
  /// failure is logged.
  static result<local_node> spawn(caf::actor_system& system, const node_config& config,
                                  std::function<void(const error&)> on_failure = {});

  result<kv_client_actor> spawn_kv_client(kv_model model, kv_rank rank = {}) const;

  /// Ends once all of the node's actors have, so it is the one to monitor.
  caf::actor supervisor() const;

private:
  std::shared_ptr<node_actors> actors_;
};

} // namespace towpath
