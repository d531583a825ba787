#pragma once

#include <towpath/messages/gateway_actor.hpp>
#include <towpath/transports/net/tls.hpp>

#include <caf/actor_system.hpp>

#include <atomic>
#include <memory>

namespace towpath {

/// CAF gives a thread that starts a system or an actor a hold on that system's logger, and the
/// system cannot end while another thread has one. This gives the hold up at the end of a scope.
struct leaves_no_hold {
  leaves_no_hold() = default;
  leaves_no_hold(const leaves_no_hold&) = delete;
  leaves_no_hold& operator=(const leaves_no_hold&) = delete;
  ~leaves_no_hold() { caf::logger::set_current_actor_system(nullptr); }
};

/// An actor system of Towpath's own, which speaks CAF's network protocol over connections that are
/// already authenticated. CAF's own TLS is not used: it spins on a connection that stays silent,
/// and blocks while it connects.
class control_system {
public:
  enum class role { embedded, server, client };

  explicit control_system(role which);
  control_system(const control_system&) = delete;
  control_system& operator=(const control_system&) = delete;
  ~control_system();

  caf::actor_system& get() { return *system_; }

  /// Offers `gateway` to the peer. Drops the connection if too many are open.
  void publish(secure_connection connection, const gateway_actor& gateway);

  /// The gateway that the peer offers.
  result<gateway_actor> connect(secure_connection connection, time_point deadline);

  /// Sends a request and waits. Returns the reply's body.
  result<std::string> call(const gateway_actor& gateway, const std::string& verb,
                           time_point deadline, const std::string& request = "{}");

private:
  caf::actor_system_config config_;
  std::atomic<std::size_t> connections_{0};
  std::unique_ptr<caf::actor_system> system_;
};

} // namespace towpath
