#pragma once

#include <towpath/experts/router/route_table.hpp>

namespace towpath::detail::experts {

/// A replica that is no Towpath node, and so says nothing of itself. Its catalogue is made up from
/// its address, with a fingerprint only for the experts that it has been compared on.
class foreign_worker {
public:
  virtual ~foreign_worker() = default;

  /// Connects, and compares it with the hosts in `table`. It blocks for a few seconds at most. The
  /// transport takes any ticket.
  virtual result<std::shared_ptr<transport>> connect(const route_table& table) = 0;
};

} // namespace towpath::detail::experts
