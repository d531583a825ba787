#pragma once

#include <towpath/transports/net/waiter.hpp>

#include <string>

namespace towpath {

/// Authenticates one new connection, and as its last step hands it to whoever will serve it. It
/// needs no deadline of its own, since the acceptor shuts a socket whose time is up.
using connection_handshake = std::function<task<status>(unique_fd socket, const waiter& waits)>;

/// Accepts connections until `loop`, which must run on one thread, has stopped. At most 128 may be
/// in their handshake, each for 5 s, and a new one pushes out the oldest. Refusals are logged with
/// the peer's address, or with `unix_address` for a Unix socket.
void accept_connections(event_loop& loop, unique_fd listener, connection_handshake handshake,
                        std::string unix_address = {});

} // namespace towpath
