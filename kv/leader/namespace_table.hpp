#pragma once

#include <towpath/core/flat_table.hpp>
#include <towpath/kv/protocol.hpp>
#include <towpath/messages/cache_stats.hpp>

#include <map>

namespace towpath::kv {

using namespace_id = std::uint32_t;

/// The namespaces that have blocks, and those blocks' cells. A namespace ends with its last user.
class namespace_table {
public:
  /// A block's row has at most `max_cells`.
  explicit namespace_table(std::uint32_t max_cells) : max_cells_(max_cells) {}

  /// Finds or adds `space`, and counts the caller as a user.
  namespace_id enter(const block_space& space);
  void leave(namespace_id id);

  const block_space& space(namespace_id id) const { return entries_[id].name->first; }

  /// Counts a block as a user, and returns its row of cells, all zero.
  std::uint32_t add_block(namespace_id id);
  void remove_block(namespace_id id, std::uint32_t row);

  /// Valid until the next `add_block`.
  std::span<std::uint64_t> cells(namespace_id id, std::uint32_t row) const {
    auto& slab = *entries_[id].slab;
    return {&slab.cells[std::size_t{row} * slab.width], slab.width};
  }

  std::size_t size() const { return ids_.size(); }

  /// The `count` that have the most bytes.
  std::vector<namespace_stats> largest(std::size_t count) const;

private:
  /// Rows of one width. A free row's first cell leads to the next free one.
  struct cell_slab {
    std::size_t width = 0;
    flat_table<std::uint64_t> cells;
    std::uint32_t rows = 0;
    std::uint64_t first_free_plus_one = 0;
  };

  struct entry {
    std::map<block_space, namespace_id>::iterator name;
    cell_slab* slab = nullptr;
    std::uint64_t users = 0;
  };

  std::uint32_t max_cells_;
  std::map<block_space, namespace_id> ids_;
  std::vector<entry> entries_;
  std::vector<namespace_id> free_ids_;
  std::map<std::uint32_t, cell_slab> slabs_;
};

} // namespace towpath::kv
