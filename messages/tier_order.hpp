#pragma once

#include <cstdint>
#include <vector>

namespace towpath {

/// A block's row in the leader's tables, and in those of its tier. Reused after the block is gone.
using block_id = std::uint32_t;

/// One batch of work for a storage tier, done in the order of the fields.
struct tier_order {
  std::vector<block_id> release;
  /// These get `block_bytes` each. The leader keeps the budget, so there is always room.
  std::vector<block_id> reserve;
  std::uint64_t block_bytes = 0;
  /// The reply has these blocks' locations.
  std::vector<block_id> locate;
};

} // namespace towpath
