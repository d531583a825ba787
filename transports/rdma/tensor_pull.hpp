#pragma once

#include <towpath/messages/pull.hpp>
#include <towpath/transports/rdma/buffer_ring.hpp>
#include <towpath/transports/rdma/connection.hpp>

namespace towpath::rdma {

/// Reads straight into a contiguous destination, which `keys` covers.
status pull_in_place(connection& link, const region& keys, const remote_place& source,
                     const pull_request& request, const gpu::stop_check& stopped);

/// Reads into a ring, and copies each batch on while the cards read the later ones. That is faster
/// than registering a destination for one use.
status pull_through_ring(connection& link, ring_pool& rings, const remote_place& source,
                         const pull_request& request, const gpu::stop_check& stopped);

} // namespace towpath::rdma
