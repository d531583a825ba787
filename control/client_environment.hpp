#pragma once

#include <towpath/control/control_client.hpp>
#include <towpath/core/executor.hpp>
#include <towpath/core/rdma_settings.hpp>

namespace towpath {

class transport;

/// What a KV client or an expert router takes from the world. The simulator replaces all of it.
struct client_environment {
  std::function<time_point()> clock;
  std::shared_ptr<control_client> control;
  std::function<result<std::shared_ptr<transport>>(const std::string& name)> make_transport;
  std::function<std::shared_ptr<executor>(unsigned threads)> make_executor;
  /// The best first.
  std::vector<std::string> transports;
  /// The transport that was asked for, if any.
  std::string required;
  /// Whether `control_client::local_address` leads to a node.
  bool has_local_node = false;

  /// Takes the transports that the registry and this thread's choice allow now. `local` may be
  /// null.
  static result<client_environment> create(const std::string& credentials,
                                           const std::string& require, bool tls,
                                           const rdma_settings& rdma,
                                           std::shared_ptr<control_endpoint> local);

  status check_address(const std::string& address) const;
};

/// The best first. RDMA cannot be encrypted.
std::vector<std::string> usable_transports(bool encrypted);

/// Warns if `wanted` names cards on a machine where RDMA cannot start.
void note_unusable_cards(const rdma_settings& wanted);

} // namespace towpath
