#pragma once

#include <towpath/core/time.hpp>
#include <towpath/kv/eviction_policy.hpp>
#include <towpath/kv/key_table.hpp>
#include <towpath/kv/namespace_table.hpp>

namespace towpath::kv {

/// The blocks of one tier: their keys, parents, parts and budget.
///
/// A held block keeps its id and its bytes, even once removed. A block is evictable when it has
/// neither holds nor children.
class prefix_index {
public:
  prefix_index(std::uint64_t capacity, std::unique_ptr<eviction_policy> policy);

  block_id find(const block_key& key) const;

  /// As `find` for each key, with the cache misses overlapped.
  std::vector<block_id> find_all(std::span<const block_key> keys) const;

  /// `block` may be `no_block`.
  block_state state(block_id block) const;

  /// Whether the block has the size and cells of `space`. Only a forged key does not.
  bool fits(block_id block, const block_space& space) const;

  wall_time written_at(block_id block) const { return rows_[block].written_at; }

  void hold(block_id block);
  void drop(block_id block);

  /// The blocks are held.
  void use(std::span<const block_id> blocks) { policy_->on_use(blocks); }

  /// Evicts until a block of `block_bytes` fits. Evicts nothing if held blocks leave no chance.
  bool make_room(std::uint64_t block_bytes);

  /// Adds an empty block, held once, after `make_room`.
  block_id insert(const block_key& key, namespace_id space, wall_time now);

  /// Gives a block without a parent this one, unless that would close a cycle. Both are held.
  void adopt(block_id child, block_id parent);

  /// Hides the block at once. Its children become orphans.
  void remove(block_id block);

  /// Reserves some cells of a held block for one writer. False if they need no writing, or have
  /// one.
  bool claim(block_id block, std::span<const std::uint32_t> part);

  /// Returns false if the block was removed in the meantime.
  bool commit(block_id block, std::span<const std::uint32_t> part,
              std::span<const std::uint64_t> checksums, wall_time now);

  /// Gives up a claim. A block with nothing else in it is removed.
  void abandon(block_id block, std::span<const std::uint32_t> part);

  /// A whole block's sealed checksums.
  std::span<const std::uint64_t> checksums(block_id block) const { return cells(block); }

  /// The blocks that have lost their bytes since the last call.
  std::vector<block_id> take_released() { return std::exchange(released_, {}); }

  namespace_table& namespaces() { return namespaces_; }
  const namespace_table& namespaces() const { return namespaces_; }
  std::string_view policy_name() const { return policy_->name(); }
  std::uint64_t capacity() const { return capacity_; }
  std::uint64_t used_bytes() const { return used_bytes_; }
  std::uint64_t held_bytes() const { return held_bytes_; }
  std::uint64_t whole_blocks() const { return whole_blocks_; }
  std::uint64_t evictions() const { return evictions_; }

  /// Recounts everything, given how often each block should be held.
  status audit(const std::map<block_id, std::uint32_t>& holds) const;

private:
  enum class life : std::uint8_t {
    free,
    indexed,
    /// Hidden, but held, so it still has its bytes.
    removed,
    /// Nothing but a parent that children still point to.
    tombstone,
  };

  struct row {
    block_key key;
    wall_time written_at;
    /// In a free row, the next free one.
    block_id parent;
    std::uint32_t children;
    std::uint32_t holds;
    namespace_id space;
    std::uint32_t cell_row;
    std::uint16_t missing_cells;
    life stage;
    bool evictable;
  };
  static_assert(sizeof(row) == 64, "one cache line a block");

  std::span<std::uint64_t> cells(block_id block) const {
    return namespaces_.cells(rows_[block].space, rows_[block].cell_row);
  }

  std::uint64_t bytes_of(block_id block) const;
  void orphan(block_id block);
  void settle(block_id block);

  std::uint64_t capacity_;
  std::unique_ptr<eviction_policy> policy_;
  flat_table<row> rows_;
  block_id first_free_ = no_block;
  key_table keys_;
  namespace_table namespaces_;
  std::vector<block_id> released_;
  std::uint64_t used_bytes_ = 0;
  std::uint64_t held_bytes_ = 0;
  std::uint64_t blocks_ = 0;
  std::uint64_t whole_blocks_ = 0;
  std::uint64_t evictions_ = 0;
};

} // namespace towpath::kv
