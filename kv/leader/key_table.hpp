#pragma once

#include <towpath/kv/kv_keys.hpp>
#include <towpath/kv/leader/next_table.hpp>
#include <towpath/messages/tier_order.hpp>

namespace towpath::kv {

/// Finds a block by its key, in eight bytes a slot. The keys themselves stay in the index's rows,
/// and a batch can prefetch its slots. It grows a little with each insertion, so it never pauses.
class key_table {
public:
  key_table() { slots_.ensure(1024); }

  void prefetch(const block_key& key) const { __builtin_prefetch(&slots_[tag_of(key) & mask()]); }

  /// The first block that may have `key` and that `accept` confirms.
  template <class Accept>
  block_id find(const block_key& key, Accept accept) const {
    const auto tag = tag_of(key);
    const auto block = slots_[probe(slots_, tag, accept)].block;
    return block != no_block || old_.size() == 0 ? block : old_[probe(old_, tag, accept)].block;
  }

  /// `key` must be absent.
  void insert(const block_key& key, block_id block);

  /// `key` must be present.
  void erase(const block_key& key, block_id block);

  std::size_t size() const { return size_; }

private:
  struct slot {
    std::uint32_t tag;
    block_id block;
  };

  /// Marks a slot of the old table whose entry has left it. A search goes on past it.
  static constexpr block_id vacated = UINT32_MAX;

  /// The slot of the block that `accept` confirms, or else a free one.
  template <class Accept>
  static std::size_t probe(const flat_table<slot>& slots, std::uint32_t tag, Accept& accept) {
    const auto mask = slots.size() - 1;
    auto at = tag & mask;
    while (slots[at].block != no_block &&
           !(slots[at].tag == tag && slots[at].block != vacated && accept(slots[at].block)))
      at = (at + 1) & mask;
    return at;
  }

  /// Keys are digests, so any of their bits will do.
  static std::uint32_t tag_of(const block_key& key);

  std::size_t mask() const { return slots_.size() - 1; }
  void place(slot entry);
  void grow();
  void move_some();

  flat_table<slot> slots_;
  next_table<slot> larger_;
  /// The smaller table from before, and how many of its slots have been emptied.
  flat_table<slot> old_;
  std::size_t moved_ = 0;
  std::size_t size_ = 0;
};

inline std::uint32_t key_table::tag_of(const block_key& key) {
  std::uint32_t tag = 0;
  __builtin_memcpy(&tag, key.bytes.data(), sizeof tag);
  return tag;
}

} // namespace towpath::kv
