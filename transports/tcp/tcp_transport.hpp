#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath::tcp {

/// The transport that works everywhere. A channel is one connection for frames, and a pool of
/// others for bytes.
///
/// One thread accepts, dials, reads frames and delivers all events. The data connections that it
/// serves, and the transfers that nobody blocks for, are coroutines on a fixed number of copy
/// threads, which start with the first of them. A blocking call runs the same coroutines on its
/// caller's thread. A connection that waits for its peer holds no thread.
result<std::shared_ptr<transport>> make_tcp_transport(const transport_config& config);

backend tcp_backend();

} // namespace towpath::tcp
