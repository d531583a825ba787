#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath::cuda {

/// Shared memory, over which a receiver also reads a sender's GPU in place, by CUDA IPC.
result<std::shared_ptr<transport>> make_cuda_transport(const transport_config& config);

/// Only the reading, over any channels, for the simulator. It has no thread and no loans: a peer's
/// memory is closed after each pull.
std::shared_ptr<transport> over_channels(std::shared_ptr<transport> inner,
                                         std::shared_ptr<gpu::port> own);

backend cuda_backend();

} // namespace towpath::cuda
