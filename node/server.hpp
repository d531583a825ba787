#pragma once

#include <towpath/node/node_config.hpp>

#include <functional>
#include <memory>

namespace caf {
class actor_system;
}

namespace towpath {

class control_endpoint;
struct node_actors;

/// A running node with its ports. Destroying it stops the node, and waits for that unless its
/// actors are in a system of the caller's.
class server {
public:
  enum class reach { control_port, this_process };

  /// It returns once the node has tried to join, and has its experts. `on_failure` is as for
  /// `local_node`. With no `system`, the actors run in the process's `control_system`.
  static result<std::unique_ptr<server>> start(const node_config& config, reach who,
                                               std::function<void(const error&)> on_failure = {},
                                               caf::actor_system* system = nullptr);

  virtual ~server() = default;

  /// Where the control port listens, with the port that was picked.
  virtual const std::string& address() const = 0;

  /// Fails the readiness probe, has other hosts take over its experts within `timeout`, and then
  /// refuses new KV calls and waits a little for those under way.
  virtual void drain(duration timeout) = 0;

  /// For clients in this process, which reach it with no connection.
  virtual std::shared_ptr<control_endpoint> endpoint() = 0;

  virtual const node_actors& actors() const = 0;
};

} // namespace towpath
