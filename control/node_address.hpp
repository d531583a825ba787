#pragma once

// How a client gets from the address that it was given to a node's sockets.

#include <towpath/core/result.hpp>
#include <towpath/messages/frame.hpp>

#include <optional>
#include <string>
#include <string_view>

namespace towpath {

/// Beside the KV cache's socket lie these two.
inline constexpr std::string_view control_socket_suffix = ".control";
inline constexpr std::string_view experts_socket_suffix = ".experts";

/// The same for all processes that could share memory. Empty if it is unknown.
const std::string& machine_id();

/// For a node's address that is the path of its socket, with or without "unix:".
std::optional<std::string> socket_path_of(std::string_view address);

/// Accepts HOST:PORT, or the path of a socket.
status check_address(const std::string& address);

/// A node cannot know which of its interfaces we reach it by, or where we have its socket's folder.
void point_at(const std::string& address, channel_ticket& ticket);

} // namespace towpath
