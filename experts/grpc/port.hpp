#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath::detail::experts {

/// Serves Expert Kit's calls. To the host it is one client, which `invite` admits.
result<std::shared_ptr<transport>> open_grpc_port(const std::string& address,
                                                  std::size_t max_connections);

} // namespace towpath::detail::experts
