#pragma once

#include <towpath/core/backend_registry.hpp>

// Expert Kit's gRPC call. This much exists in every build, and the rest only with TOWPATH_GRPC.
namespace towpath {
class transport;
}

namespace towpath::detail::experts {

class foreign_worker;

inline constexpr const char* grpc_name = "grpc";
inline constexpr std::string_view grpc_scheme = "grpc://";

/// What the backend of the kind "channel" holds.
struct expert_channel {
  /// Listens on HOST:PORT. The transport has one channel, on which all its clients' calls come.
  result<std::shared_ptr<transport>> (*open_port)(const std::string& address,
                                                  std::size_t max_connections);

  /// Checks a grpc:// address, and connects to nothing yet.
  result<std::shared_ptr<foreign_worker>> (*make_worker)(const std::string& address);
};

backend grpc_backend();

/// Fails with the reason why this build or machine has none.
result<expert_channel> grpc_channel();

} // namespace towpath::detail::experts
