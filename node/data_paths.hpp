#pragma once

#include <towpath/node/node_config.hpp>
#include <towpath/transports/transport.hpp>

#include <map>

// How a node offers its transports, and how a client finds its way to them.
namespace towpath {

/// Beside the KV cache's socket lie these two.
inline constexpr std::string_view control_socket_suffix = ".control";
inline constexpr std::string_view experts_socket_suffix = ".experts";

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

/// The same for all processes that could share memory. Empty if it is unknown.
const std::string& machine_id();

/// For a node's address that is the path of its socket, with or without "unix:".
std::optional<std::string> socket_path_of(std::string_view address);

/// A node cannot know which of its interfaces we reach it by, or where we have its socket's folder.
void point_at(const std::string& address, channel_ticket& ticket);

} // namespace towpath
