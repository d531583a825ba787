#pragma once

#include <towpath/core/os/poller.hpp>
#include <towpath/transports/net/address.hpp>
#include <towpath/transports/net/tls.hpp>

#include <atomic>
#include <functional>
#include <map>
#include <thread>

namespace towpath {

/// Listens for control connections, and passes on those that show the cluster's credentials.
/// Strangers never reach CAF, and cost a descriptor for a few seconds at most.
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

  host_port address() const;

private:
  struct stranger {
    secure_connection connection;
    host_port from;
    time_point deadline;
  };

  void run();
  void accept();
  void continue_handshake(std::uint64_t key);
  void dismiss(std::uint64_t key);
  void report(const stranger& refused, const error& reason);

  unique_fd listener_;
  std::string path_;
  poller poller_;
  tls_context context_;
  handler on_connection_;
  std::map<std::uint64_t, stranger> strangers_;
  std::uint64_t last_key_ = 0;
  time_point listen_again_;
  time_point report_again_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

} // namespace towpath
