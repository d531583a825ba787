#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath::rdma {

class device;

/// The transport over InfiniBand and RoCE. It has run on Soft-RoCE, and never on a real card.
result<std::shared_ptr<transport>> make_rdma_transport(const transport_config& config);

/// The same on cards that are open already.
result<std::shared_ptr<transport>> make_transport_on(std::vector<std::shared_ptr<device>> cards,
                                                     const transport_config& config);

backend rdma_backend();

} // namespace towpath::rdma
