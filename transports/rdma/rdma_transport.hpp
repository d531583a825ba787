#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath::rdma {

/// The transport over InfiniBand and RoCE. It has run on Soft-RoCE, and never on a real card.
result<std::shared_ptr<transport>> make_rdma_transport(const transport_config& config);

backend rdma_backend();

} // namespace towpath::rdma
