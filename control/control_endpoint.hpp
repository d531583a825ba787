#pragma once

#include <towpath/messages/control.hpp>
#include <towpath/transports/net/tls.hpp>

#include <caf/actor.hpp>

namespace towpath {

class actor_mailbox;
class control_system;

/// The serving side of the control protocol, in both of its versions: an actor that peers send
/// their requests to, and that hands them to a `control::handler`. Thread-safe.
class control_endpoint {
public:
  explicit control_endpoint(control::handler serve);
  control_endpoint(const control_endpoint&) = delete;
  control_endpoint& operator=(const control_endpoint&) = delete;
  /// Closes its connections, and does not wait for that.
  ~control_endpoint();

  /// Serves a connection that a `control_port` has authenticated, unless too many are open.
  void accept(secure_connection connection);

  const caf::actor& actor() const { return actor_; }

private:
  std::shared_ptr<control_system> system_;
  std::shared_ptr<actor_mailbox> mailbox_;
  caf::actor actor_;
  /// Each open connection has a copy.
  std::shared_ptr<int> slots_ = std::make_shared<int>();
};

} // namespace towpath
