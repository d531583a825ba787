#pragma once

#include <towpath/core/units.hpp>

namespace towpath::kv {

/// What a block takes of a tier's budget: whole cache lines, or whole pages for a large one, which
/// keeps the holes that large blocks leave from splintering.
constexpr std::uint64_t footprint(std::uint64_t block_bytes) {
  return round_up(block_bytes, block_bytes < 64 * kib ? 64 : 4 * kib);
}

/// The most blocks that a tier of `capacity` bytes holds.
constexpr std::uint64_t max_blocks(std::uint64_t capacity) {
  return std::min(capacity / footprint(1), std::uint64_t{1} << 30U);
}

/// Block ids stay below this. A removed parent keeps its id while it has children.
constexpr std::uint64_t block_id_limit(std::uint64_t capacity) {
  return 2 * max_blocks(capacity) + 2;
}

} // namespace towpath::kv
