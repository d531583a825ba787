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

/// `arena::transfer` for an arena that is not mapped here. Records pass through a buffer, a few at
/// a time, since their checksums are taken while they are packed.
result<transfer_report> ranged_transfer(const arena_shape& remote, const transfer_request& request,
                                        const range_mover& move,
                                        const std::function<bool()>& stopped);

} // namespace towpath
