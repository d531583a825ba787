#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <towpath/transports/net/tls.hpp>

#include <optional>
#include <string>

namespace towpath {

struct control_credentials {
  /// Empty means the default one.
  std::string folder;
  /// Set if they have been read already.
  std::optional<tls_context> loaded;
};

/// Connects to a node's control port, makes one call, and returns the reply's body. No thread or
/// connection outlives it.
result<std::string> call_node(const std::string& address, const control_credentials& keys,
                              const std::string& verb, time_point deadline,
                              const std::string& request = "{}");

} // namespace towpath
