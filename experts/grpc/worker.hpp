#pragma once

#include <towpath/experts/router/foreign_worker.hpp>

namespace towpath::detail::experts {

/// A worker that serves one of Expert Kit's calls. Each time that it connects, it must give what
/// the hosts give for a test token on a sample of its experts.
result<std::shared_ptr<foreign_worker>> make_grpc_worker(const std::string& address);

} // namespace towpath::detail::experts
