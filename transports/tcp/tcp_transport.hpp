#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath::tcp {

/// The transport that works everywhere. A channel is one connection for frames, and a pool of
/// others for bytes, each served by a thread of its own so that a stuck peer holds up no other.
result<std::shared_ptr<transport>> make_tcp_transport(const transport_config& config);

backend tcp_backend();

} // namespace towpath::tcp
