#pragma once

#include <towpath/control/node_address.hpp>
#include <towpath/node/node_config.hpp>
#include <towpath/transports/net/credentials.hpp>
#include <towpath/transports/transport.hpp>

#include <map>

// How a node offers its transports.
namespace towpath {

/// What a node with a control port has for its data paths.
struct network_identity {
  std::string listen_host;
  /// What other machines reach the control port by.
  std::string address;
  tls_context credentials;
  std::string credentials_folder;
  /// Empty with no HTTP port.
  std::string http_address;
};

/// The best first. RDMA cannot be encrypted.
std::vector<std::string> usable_transports(bool encrypted);

/// Listens on every transport but shm that works here.
std::map<std::string, std::shared_ptr<transport>>
listen_on_network(const node_config& config, const network_identity& network,
                  const std::shared_ptr<arena>& exported);

} // namespace towpath
