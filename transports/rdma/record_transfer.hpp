#pragma once

#include <towpath/messages/transfer.hpp>
#include <towpath/transports/rdma/buffer_ring.hpp>
#include <towpath/transports/rdma/side_protocol.hpp>

namespace towpath::rdma {

/// `transport::transfer`, with all its stages. Batches pass through a ring, so that the cards move
/// the later ones while an earlier one is unpacked, and the earlier ones while a later one is
/// packed.
result<transfer_report> transfer_records(connection& link, ring_pool& rings,
                                         const remote_arena& peer, const transfer_request& request,
                                         const gpu::stop_check& stopped);

} // namespace towpath::rdma
