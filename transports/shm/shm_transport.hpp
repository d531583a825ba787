#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath::shm {

/// The transport between processes of one machine. Frames travel in shared rings, and a transfer
/// is one copy to or from the peer's mapped arena.
result<std::shared_ptr<transport>> make_shm_transport(const transport_config& config);

backend shm_backend();

} // namespace towpath::shm
