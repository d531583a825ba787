#pragma once

#include <towpath/core/flat_table.hpp>
#include <towpath/kv/kv_keys.hpp>
#include <towpath/messages/tier_order.hpp>

namespace towpath::kv {

/// Finds a block by its key, in eight bytes a slot. The keys themselves stay in the index's rows,
/// and a batch can prefetch its slots.
class key_table {
public:
  key_table() { slots_.ensure(1024); }

  void prefetch(const block_key& key) const { __builtin_prefetch(&slots_[tag_of(key) & mask()]); }

  /// The first block that may have `key` and that `accept` confirms.
  template <class Accept>
  block_id find(const block_key& key, Accept accept) const {
    const auto tag = tag_of(key);
    for (auto at = tag & mask(); slots_[at].block != no_block; at = (at + 1) & mask())
      if (slots_[at].tag == tag && accept(slots_[at].block))
        return slots_[at].block;
    return no_block;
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

  /// Keys are digests, so any of their bits will do.
  static std::uint32_t tag_of(const block_key& key);

  std::size_t mask() const { return slots_.size() - 1; }
  void place(slot entry);

  flat_table<slot> slots_;
  std::size_t size_ = 0;
};

inline std::uint32_t key_table::tag_of(const block_key& key) {
  std::uint32_t tag = 0;
  __builtin_memcpy(&tag, key.bytes.data(), sizeof tag);
  return tag;
}

} // namespace towpath::kv
