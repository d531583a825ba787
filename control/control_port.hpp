#pragma once

#include <towpath/core/os/thread.hpp>
#include <towpath/transports/net/address.hpp>
#include <towpath/transports/net/tls.hpp>

#include <functional>

namespace towpath {

class event_loop;
class poller;

/// Listens for control connections, and passes on those that show the cluster's credentials.
/// Others never reach CAF, and cost a descriptor for a few seconds at most.
class control_port {
public:
  using handler = std::function<void(secure_connection)>;

  static result<std::unique_ptr<control_port>> open(const host_port& address, tls_context context);

  /// On a Unix socket, whose file ends with it.
  static result<std::unique_ptr<control_port>> open(const std::string& path, unsigned mode,
                                                    tls_context context);

  control_port(unique_fd listener, poller events, tls_context context);
  control_port(const control_port&) = delete;
  control_port& operator=(const control_port&) = delete;
  ~control_port();

  /// Starts to accept. `on_connection` runs on the port's own thread.
  void serve(handler on_connection);

  host_port address() const { return address_; }

private:
  task<status> authenticate(unique_fd socket, const waiter& waits);

  unique_fd listener_;
  host_port address_;
  std::string path_;
  tls_context context_;
  handler on_connection_;
  std::unique_ptr<event_loop> loop_;
  reserved_thread thread_{"towpath-port"};
};

} // namespace towpath
