#pragma once

#include <towpath/kv/kv_client_actor.hpp>
#include <towpath/messages/credit_pool_actor.hpp>
#include <towpath/messages/expert_host_actor.hpp>
#include <towpath/node/node_config.hpp>

#include <caf/actor.hpp>

#include <functional>
#include <memory>

namespace towpath {

class control_endpoint;
class server;

/// A node's actors, running in a CAF system of the caller's. The system needs no modules or
/// settings for them. Destroying this stops them and their clients, once what is only in memory has
/// been written out.
class local_node {
public:
  /// Starts a node for this process alone, which opens no port. With `cluster.join`, `http` or
  /// `experts.memory` in `config` it is the same as `listen`.
  ///
  /// `on_failure` runs on an actor's thread, after a failure has stopped the node. Without it, the
  /// failure is logged.
  static result<local_node> spawn(caf::actor_system& system, const node_config& config,
                                  std::function<void(const error&)> on_failure = {});

  /// Starts a node as `towpath serve` does: it listens on `config.listen`, and joins the cluster
  /// that `config` names. It blocks until the node has tried to join and has its experts, so call
  /// it from outside the actors.
  static result<local_node> listen(caf::actor_system& system, const node_config& config,
                                   std::function<void(const error&)> on_failure = {});

  /// Where it listens, with the port that was picked. Empty if it does not.
  const std::string& address() const;

  /// Lets other processes use `pool` under `name`, through `spawn_remote_credit_pool`.
  void share_credit_pool(std::string name, credit_pool_actor pool) const;

  result<kv_client_actor> spawn_kv_client(kv_model model, kv_rank rank = {}) const;

  /// The node's expert host. Null unless its configuration names a checkpoint.
  expert_host_actor experts() const;

  /// Ends once all of the node's actors have, so it is the one to monitor.
  caf::actor supervisor() const;

  // Internal.
  const std::string& credentials() const { return credentials_; }
  std::shared_ptr<control_endpoint> endpoint() const;

private:
  static result<local_node> start(caf::actor_system& system, const node_config& config,
                                  bool listens, std::function<void(const error&)> on_failure);

  std::shared_ptr<server> server_;
  std::string credentials_;
};

} // namespace towpath
