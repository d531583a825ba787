#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath::shm {

/// The transport between processes of one machine. Frames travel in shared rings, and a transfer
/// is one copy to or from the peer's mapped arena.
result<std::shared_ptr<transport>> make_shm_transport(const transport_config& config);

/// While this lives, the peer that invited us does not see the channel close, unless this process
/// ends. Null if the channel has closed already, or `path` is another transport.
std::shared_ptr<void> keep_open(transport& path, channel_id channel);

backend shm_backend();

} // namespace towpath::shm
