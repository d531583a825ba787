#pragma once

#include <towpath/core/flat_table.hpp>
#include <towpath/kv/leader/tenant_table.hpp>
#include <towpath/kv/protocol.hpp>
#include <towpath/messages/cache_stats.hpp>

#include <map>

namespace towpath::kv {

using namespace_id = std::uint32_t;

/// The namespaces that have blocks, and those blocks' cells. A namespace ends with its last user.
class namespace_table {
public:
  /// A block's row has at most `max_cells`.
  namespace_table(std::uint32_t max_cells, tier_quotas quotas)
      : max_cells_(max_cells), tenants_(std::move(quotas)) {}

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

  tenant_table& tenants() { return tenants_; }
  const tenant_table& tenants() const { return tenants_; }

  /// Null if the tenant has no quota.
  tenant_account* account(namespace_id id) const { return entries_[id].account; }

  void count_whole(namespace_id id, int change) { entries_[id].whole_blocks += change; }

  /// Applies the purges to all namespaces, also to those that come later, until `end_purges`.
  /// Returns the whole blocks of the namespaces that they newly take altogether.
  std::uint64_t begin_purges(std::span<const purge_record> purges);
  void end_purges();

  /// Whether the purges concern any namespace that it has had.
  bool has_purged() const { return has_purged_; }

  /// The purges take the blocks that were written until this time.
  wall_time cutoff(namespace_id id) const { return entries_[id].cutoff; }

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
    tenant_account* account = nullptr;
    std::uint64_t users = 0;
    std::uint64_t whole_blocks = 0;
    wall_time cutoff = wall_time::min();
  };

  void apply(std::span<const purge_record> purges, entry& to);

  std::uint32_t max_cells_;
  tenant_table tenants_;
  std::vector<purge_record> purges_;
  bool has_purged_ = false;
  std::map<block_space, namespace_id> ids_;
  std::vector<entry> entries_;
  std::vector<namespace_id> free_ids_;
  std::map<std::uint32_t, cell_slab> slabs_;
};

} // namespace towpath::kv
