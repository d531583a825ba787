#pragma once

#include <towpath/transports/arena.hpp>

namespace towpath {

/// The two memories of an arena, as a network transport names them.
enum class arena_part : std::uint64_t { bytes = 1, guards = 2 };

struct remote_range {
  arena_part part;
  std::uint64_t offset;
  std::uint64_t size;
};

/// Moves a list of the peer's ranges to or from `local`, in which they lie end to end.
using range_mover = std::function<status(transfer_direction, std::span<const remote_range>,
                                         std::span<std::byte> local)>;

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
                                        const range_streamer& stream = {});

} // namespace towpath
