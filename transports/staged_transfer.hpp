#pragma once

#include <towpath/transports/arena.hpp>

namespace towpath {

/// Moves a request's records between a GPU and an arena that is mapped here but is not pinned,
/// through pinned buffers. The request has been checked. A large one is shared among threads, so
/// that one copies on the CPU while another's bytes cross the bus.
///
/// Calls `on_stage` for each stage in turn, once all records have it. Returns the checksums.
result<std::vector<std::uint64_t>>
staged_transfer(const arena& memory, const transfer_request& request,
                const std::function<void(std::size_t stage)>& on_stage,
                const std::function<bool()>& stopped);

} // namespace towpath
