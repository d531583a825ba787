#include <towpath/kv/leader/key_table.hpp>

namespace towpath::kv {

void key_table::insert(const block_key& key, block_id block) {
  if (++size_ * 3 > slots_.size() * 2 && old_.size() == 0)
    grow();
  if (old_.size() != 0)
    move_some();
  place({tag_of(key), block});
}

void key_table::grow() {
  constexpr std::size_t bytes_per_insertion = 512;
  // A fuller table is only slower, until it is nearly full.
  if (!larger_.prepare(slots_.size() * 2, bytes_per_insertion) && size_ * 16 <= slots_.size() * 15)
    return;
  old_ = std::exchange(slots_, larger_.take(slots_.size() * 2));
  moved_ = 0;
}

void key_table::move_some() {
  constexpr std::size_t slots_per_insertion = 16;
  for (const auto end = moved_ + slots_per_insertion; moved_ < end; ++moved_)
    if (auto& each = old_[moved_]; each.block != no_block && each.block != vacated) {
      place(each);
      each.block = vacated;
    }
  if (moved_ == old_.size())
    old_ = {};
}

void key_table::erase(const block_key& key, block_id block) {
  --size_;
  const auto is_wanted = [block](block_id other) { return other == block; };
  auto hole = probe(slots_, tag_of(key), is_wanted);
  if (slots_[hole].block == no_block) {
    old_[probe(old_, tag_of(key), is_wanted)].block = vacated;
    return;
  }
  // Pulls later entries back over the hole, so that no tombstones pile up.
  for (auto at = (hole + 1) & mask(); slots_[at].block != no_block; at = (at + 1) & mask()) {
    if (((at - slots_[at].tag) & mask()) >= ((at - hole) & mask())) {
      slots_[hole] = slots_[at];
      hole = at;
    }
  }
  slots_[hole] = {};
}

void key_table::place(slot entry) {
  auto at = entry.tag & mask();
  while (slots_[at].block != no_block)
    at = (at + 1) & mask();
  slots_[at] = entry;
}

} // namespace towpath::kv
