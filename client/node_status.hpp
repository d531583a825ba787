#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <string>

namespace towpath {

/// The JSON that `towpath status --json` prints for the node at HOST:PORT. An empty `credentials`
/// means `TOWPATH_CREDENTIALS`, or else the user's default folder.
result<std::string> node_status(const std::string& address, const std::string& credentials = {},
                                duration timeout = std::chrono::seconds{5});

} // namespace towpath
