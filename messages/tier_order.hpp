#pragma once

#include <cstdint>
#include <vector>

namespace towpath {

/// A block's row in the leader's tables, and in those of its tier. Reused after the block is gone.
using block_id = std::uint32_t;

/// Block 0 is never used, so that zeroed tables mean "none".
inline constexpr block_id no_block = 0;

/// A block gets this many bytes, or with none gives up those that it has.
struct block_change {
  block_id block = no_block;
  std::uint64_t bytes = 0;
};

/// One batch of work for the memory tier, done in order.
struct tier_order {
  /// The leader keeps the budget, so there is always room.
  std::vector<block_change> changes;
  /// The reply has these blocks' locations.
  std::vector<block_id> locate;
};

} // namespace towpath
