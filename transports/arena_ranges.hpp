#pragma once

#include <towpath/core/ids.hpp>
#include <towpath/core/result.hpp>
#include <towpath/messages/transfer_report.hpp>

#include <functional>
#include <span>

// An arena is the memory that a node or a relay exports to its peers. A transport that can read and
// write ranges of a peer's arena carries KV blocks with `ranged_transfer`.
namespace towpath {

class arena;
struct transfer_request;

/// What is needed to check locations in an arena that is not mapped here.
struct arena_shape {
  incarnation id{};
  std::uint64_t bytes = 0;
  std::uint64_t guards = 0;

  /// Checks all that `request` says about the arena.
  status check(const transfer_request& request) const;
};

/// The two memories of an arena. Guards are counters of 8 bytes, which peers only read.
enum class arena_part : std::uint64_t { bytes = 1, guards = 2 };

/// For the side that exports the arena. Its memories are page-aligned and never move.
arena_shape shape_of(const arena& exported);
std::span<std::byte> memory_of(const arena& exported, arena_part part);

struct remote_range {
  arena_part part;
  std::uint64_t offset;
  std::uint64_t size;
};

/// Moves a list of the peer's ranges to or from `local`, in which they lie end to end.
using range_mover = std::function<status(transfer_direction, std::span<const remote_range>,
                                         std::span<std::byte> local)>;

/// All of `transport::transfer` but the moving of bytes. Records pass through a buffer, a few at a
/// time, since their checksums are taken while they are packed.
result<transfer_report> ranged_transfer(const arena_shape& remote, const transfer_request& request,
                                        const range_mover& move,
                                        const std::function<bool()>& stopped);

} // namespace towpath
