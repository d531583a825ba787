#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath::nccl {

/// TCP, beside which each channel has a communicator of two ranks for tensors on GPUs. The receiver
/// asks for every piece, so sends and receives pair up whatever the order of puts and gets.
result<std::shared_ptr<transport>> make_nccl_transport(const transport_config& config);

backend nccl_backend();

} // namespace towpath::nccl
