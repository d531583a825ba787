#pragma once

#include <towpath/core/time.hpp>
#include <towpath/kv/footprint.hpp>
#include <towpath/kv/key_change.hpp>
#include <towpath/kv/leader/key_table.hpp>
#include <towpath/kv/leader/namespace_table.hpp>
#include <towpath/kv/leader/policy/eviction_policy.hpp>

#include <functional>

namespace towpath::kv {

/// What a tier's blocks take, and how many of their cells' checksums its index keeps.
struct index_costs {
  std::uint64_t (*footprint)(const block_space&) = [](const block_space& space) {
    return kv::footprint(space.block_bytes);
  };
  std::uint32_t max_cells = UINT32_MAX;
};

/// The blocks of one tier: their keys, parents, parts and budget.
///
/// A held block keeps its id and its bytes, even once removed. A block is evictable when it has
/// neither holds nor children.
class prefix_index {
public:
  prefix_index(std::uint64_t capacity, std::unique_ptr<eviction_policy> policy,
               index_costs costs = {}, tier_quotas quotas = {});

  block_id find(const block_key& key) const;

  /// As `find` for each key, with the cache misses overlapped.
  std::vector<block_id> find_all(std::span<const block_key> keys) const;

  /// `block` may be `no_block`.
  block_state state(block_id block) const;

  /// Whether the block has the size and cells of `space`. Only a forged key does not.
  bool fits(block_id block, const block_space& space) const;

  wall_time written_at(block_id block) const { return rows_[block].written_at; }
  const block_key& key_of(block_id block) const { return rows_[block].key; }
  const block_space& space_of(block_id block) const {
    return namespaces_.space(rows_[block].space);
  }
  bool is_held(block_id block) const { return rows_[block].holds != 0; }
  std::uint32_t children_of(block_id block) const { return rows_[block].children; }
  std::uint64_t bytes_of(block_id block) const;

  /// `no_block` for an orphan.
  block_id parent_of(block_id block) const {
    return rows_[rows_[block].parent].stage == life::indexed ? rows_[block].parent : no_block;
  }

  std::size_t id_limit() const { return rows_.size(); }

  /// Visits the blocks that `find` finds. `visit` may remove them.
  template <class Visit>
  void each_block(Visit visit) const {
    for (block_id block = 1; block < rows_.size(); ++block)
      if (rows_[block].stage == life::indexed)
        visit(block);
  }

  void hold(block_id block);
  void drop(block_id block);

  /// The blocks are held.
  void use(const block_use& request) { policy_->on_use(request); }

  /// Whether blocks that take `bytes` fit with no eviction.
  bool has_room(std::uint64_t bytes) const {
    return used_bytes_ + bytes <= capacity_ && blocks_ < max_blocks(capacity_);
  }

  /// How many more bytes the tenant of `space` may take.
  std::uint64_t allowance(const block_space& space) const {
    return namespaces_.tenants().allowance(space.tenant);
  }

  /// The block that the tenant of `space` should evict to stay within its quota.
  std::optional<block_id> victim_of(const block_space& space);

  /// The block to evict next: one that the last eviction has made useless, or else the policy's.
  std::optional<block_id> victim() { return stranded_ != no_block ? stranded_ : policy_->victim(); }

  /// The same, to make room for `space`. Quotas may add up to more than the tier. So that a burst
  /// still spares the others, a tenant with a large share evicts its own blocks before any that
  /// another tenant has lately used.
  std::optional<block_id> victim_for(const block_space& space,
                                     const std::function<duration(block_id)>& idle_time);

  /// Adds an empty block, held once. There must be room.
  block_id insert(const block_key& key, namespace_id space, wall_time now);

  /// Gives a block without a parent this one, unless that would close a cycle.
  void adopt(block_id child, block_id parent);

  /// Hides the block at once. Its children become orphans. `why` explains later misses of a block
  /// that was whole.
  void remove(block_id block, miss_reason why = {});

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

  /// The blocks that have got or lost their bytes since the last call, in order.
  std::vector<block_change> take_changes() { return std::exchange(changes_, {}); }
  std::size_t pending_changes() const { return changes_.size(); }

  /// From now on, adds the key of each block that becomes whole, or ceases to be, to `journal`.
  void keep_journal(std::vector<key_change>* journal) { journal_ = journal; }

  /// Gives each block the time that `corrected` makes of its own.
  void correct_times(const std::function<wall_time(wall_time)>& corrected) {
    for (block_id block = 1; block < rows_.size(); ++block)
      rows_[block].written_at = corrected(rows_[block].written_at);
  }

  /// From now until `end_purges`, the blocks that these take are doomed. They stay until the owner
  /// removes them. Returns what `namespace_table::begin_purges` does.
  std::uint64_t begin_purges(std::span<const purge_record> purges);
  void end_purges();
  bool is_purging() const { return sweep_at_ != no_block; }

  /// `block` may be `no_block`.
  bool is_doomed(block_id block) const {
    return is_purging() && rows_[block].stage == life::indexed &&
           rows_[block].written_at <= namespaces_.cutoff(rows_[block].space);
  }

  /// The next doomed block, if it is among the next `rows`, which it counts down.
  block_id next_doomed(std::size_t& rows);
  bool has_swept() const { return !namespaces_.has_purged() || sweep_at_ >= rows_.size(); }

  namespace_table& namespaces() { return namespaces_; }
  const namespace_table& namespaces() const { return namespaces_; }
  eviction_policy& policy() { return *policy_; }
  const eviction_policy& policy() const { return *policy_; }
  std::uint64_t capacity() const { return capacity_; }
  std::uint64_t used_bytes() const { return used_bytes_; }
  std::uint64_t held_bytes() const { return held_bytes_; }
  std::uint64_t whole_blocks() const { return whole_blocks_; }
  std::uint64_t indexed_blocks() const { return keys_.size(); }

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

  void count_whole(const row& self, int change, miss_reason why = {});
  void orphan(block_id block);
  void settle(block_id block);

  std::uint64_t capacity_;
  index_costs costs_;
  std::unique_ptr<eviction_policy> policy_;
  flat_table<row> rows_;
  block_id first_free_ = no_block;
  /// An evictable block that needs descendants and has just lost its last one.
  block_id stranded_ = no_block;
  key_table keys_;
  namespace_table namespaces_;
  std::vector<block_change> changes_;
  std::vector<key_change>* journal_ = nullptr;
  /// While it purges: no block below this one is doomed.
  block_id sweep_at_ = no_block;
  std::uint64_t used_bytes_ = 0;
  std::uint64_t held_bytes_ = 0;
  std::uint64_t blocks_ = 0;
  std::uint64_t whole_blocks_ = 0;
};

} // namespace towpath::kv
