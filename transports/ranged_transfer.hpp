#pragma once

#include <towpath/transports/arena.hpp>

namespace towpath {

/// Fills a buffer with the next bytes of a stream.
using byte_source = std::function<status(std::span<std::byte> into)>;

/// Has the peer send ranges as one stream, which `consume` reads to its end.
using range_streamer = std::function<status(
    std::span<const remote_range>, const std::function<status(const byte_source&)>& consume)>;

/// `arena::transfer` for an arena that is not mapped here. Records pass through a buffer, a few at
/// a time, since their checksums are taken while they are packed. With `stream`, the peer sends the
/// next meanwhile.
result<transfer_report> ranged_transfer(const arena_shape& remote, const transfer_request& request,
                                        const range_mover& move,
                                        const std::function<bool()>& stopped,
                                        const range_streamer& stream);

} // namespace towpath
