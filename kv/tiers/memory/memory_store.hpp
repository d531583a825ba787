#pragma once

#include <towpath/actors/range_allocator.hpp>
#include <towpath/core/flat_table.hpp>
#include <towpath/messages/tier_order.hpp>
#include <towpath/transports/arena.hpp>

namespace towpath::kv {

/// Places blocks in an arena. A block takes one hole where one is large enough, and several where
/// none is, so every free byte is usable and no block size can starve another.
class memory_store {
public:
  explicit memory_store(std::shared_ptr<arena> memory);

  location_list apply(const tier_order& order);

private:
  /// An extent, and the row of the block's next one in `overflow_`, or zero.
  struct piece {
    extent where;
    std::uint32_t next;
  };

  void release(block_id block);
  void reserve(block_id block, std::uint64_t bytes);

  std::shared_ptr<arena> memory_;
  range_allocator holes_;
  flat_table<piece> first_;
  flat_table<piece> overflow_;
  std::uint32_t free_overflow_ = 0;
};

} // namespace towpath::kv
