#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace towpath {

/// Why a call failed. The numbers travel between processes, so they never change.
enum class errc : std::uint16_t {
  invalid_argument = 1,
  not_found = 2,
  not_implemented = 3,
  no_capable_backend = 4,
  timeout = 5,
  cancelled = 6,
  /// A queue or budget is full. The same call may succeed later.
  overloaded = 7,
  out_of_memory = 8,
  /// A lease, ticket or location that has been released, revoked or outlived by a restart.
  stale_handle = 9,
  unreachable = 10,
  peer_lost = 11,
  unauthenticated = 12,
  /// A peer sent something malformed, or speaks another version.
  protocol = 13,
  io = 14,
  internal = 15,
};

/// The enumerator's name, such as "timeout".
std::string_view to_string(errc code);

/// A code for programs, and a message for people that names the thing and the cause.
struct error {
  errc code = errc::internal;
  std::string message;
};

} // namespace towpath
