#pragma once

#include <towpath/node/node_config.hpp>

#include <functional>
#include <memory>

namespace towpath {

/// A node with an actor system of its own. Destroying it stops the node and waits.
class server {
public:
  enum class reach { control_port, this_process };

  /// It returns once the node has tried to join, and has its experts. `on_failure` is as for
  /// `local_node`.
  static result<std::unique_ptr<server>> start(const node_config& config, reach who,
                                               std::function<void(const error&)> on_failure = {});

  virtual ~server() = default;

  /// Where the control port listens, with the port that was picked.
  virtual const std::string& address() const = 0;

  /// Fails the readiness probe, has other hosts take over its experts within `timeout`, and then
  /// refuses new KV calls and waits a little for those under way.
  virtual void drain(duration timeout) = 0;

  /// As `call_node`, with no network.
  virtual result<std::string> call(const std::string& verb, time_point deadline,
                                   const std::string& request = "{}") = 0;
};

} // namespace towpath
