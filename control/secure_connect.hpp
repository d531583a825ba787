#pragma once

#include <towpath/core/time.hpp>
#include <towpath/transports/net/tls.hpp>

#include <functional>

namespace towpath {

/// Connects to a control port, and has both sides show their credentials. Unless they are `loaded`,
/// ours are read from `folder`. It blocks, and asks `stopped` every few milliseconds.
result<secure_connection> secure_connect(const std::string& address, const std::string& folder,
                                         const std::optional<tls_context>& loaded,
                                         time_point deadline, const std::function<bool()>& stopped);

} // namespace towpath
