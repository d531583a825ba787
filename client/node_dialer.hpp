#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath {

class server;

/// How a client gets from a node's address to a transport and a ticket for it. Thread-safe.
class node_dialer {
public:
  static constexpr const char* embedded_address = "embedded";

  /// Takes the transports that the registry and this thread's choice allow now. `embedded` may be
  /// null, and must outlive it.
  static result<node_dialer> create(std::string credentials, const std::string& require, bool tls,
                                    server* embedded);

  /// The transport that was asked for, if any.
  const std::string& required() const { return required_; }

  /// The best first.
  const std::vector<std::string>& transports() const { return transports_; }

  status check_address(const std::string& address) const;

  /// One call on the node's control port.
  result<std::string> call(const std::string& address, const char* verb, time_point deadline,
                           const std::string& request = "{}") const;

  /// `no_capable_backend` means that another transport may work. With `expected`, another run of
  /// the node refuses.
  result<channel_ticket> attach(const std::string& address, const char* verb,
                                const std::string& transport, time_point deadline,
                                incarnation expected = {}) const;

  result<std::shared_ptr<transport>> make_path(const std::string& name) const;

private:
  std::string credentials_;
  std::string required_;
  bool tls_ = false;
  server* embedded_ = nullptr;
  std::vector<std::string> transports_;
};

} // namespace towpath
