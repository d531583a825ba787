#include <towpath/kv/leader/key_table.hpp>

namespace towpath::kv {

void key_table::insert(const block_key& key, block_id block) {
  if (flat_table<slot> larger; ++size_ * 3 > slots_.size() * 2) {
    // A fuller table is only slower, until it is nearly full.
    if (size_ * 16 > slots_.size() * 15)
      larger.ensure(slots_.size() * 2);
    else if (!larger.try_ensure(slots_.size() * 2))
      return place({tag_of(key), block});
    const auto old = std::exchange(slots_, std::move(larger));
    for (std::size_t at = 0; at < old.size(); ++at)
      if (old[at].block != no_block)
        place(old[at]);
  }
  place({tag_of(key), block});
}

void key_table::erase(const block_key& key, block_id block) {
  auto hole = tag_of(key) & mask();
  while (slots_[hole].block != block)
    hole = (hole + 1) & mask();
  // Pulls later entries back over the hole, so that no tombstones pile up.
  for (auto at = (hole + 1) & mask(); slots_[at].block != no_block; at = (at + 1) & mask()) {
    if (((at - slots_[at].tag) & mask()) >= ((at - hole) & mask())) {
      slots_[hole] = slots_[at];
      hole = at;
    }
  }
  slots_[hole] = {};
  --size_;
}

void key_table::place(slot entry) {
  auto at = entry.tag & mask();
  while (slots_[at].block != no_block)
    at = (at + 1) & mask();
  slots_[at] = entry;
}

} // namespace towpath::kv
