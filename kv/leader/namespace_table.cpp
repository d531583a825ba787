#include <towpath/kv/leader/namespace_table.hpp>

#include <algorithm>

namespace towpath::kv {

namespace_id namespace_table::enter(const block_space& space) {
  const auto [name, fresh] = ids_.try_emplace(space);
  if (fresh) {
    if (free_ids_.empty()) {
      free_ids_.push_back(static_cast<namespace_id>(entries_.size()));
      entries_.emplace_back();
    }
    name->second = free_ids_.back();
    free_ids_.pop_back();
    const auto width = std::min(space.cells, max_cells_);
    auto& slab = slabs_[width];
    slab.width = width;
    entries_[name->second] = {name, &slab, tenants_.enter(space.tenant)};
    apply(purges_, entries_[name->second]);
  }
  ++entries_[name->second].users;
  return name->second;
}

void namespace_table::leave(namespace_id id) {
  if (--entries_[id].users != 0)
    return;
  tenants_.leave(space(id).tenant);
  ids_.erase(entries_[id].name);
  free_ids_.push_back(id);
}

std::uint32_t namespace_table::add_block(namespace_id id) {
  ++entries_[id].users;
  auto& slab = *entries_[id].slab;
  if (slab.first_free_plus_one == 0) {
    slab.cells.ensure((slab.rows + std::size_t{1}) * slab.width);
    return slab.rows++;
  }
  const auto row = static_cast<std::uint32_t>(slab.first_free_plus_one - 1);
  slab.first_free_plus_one = cells(id, row)[0];
  std::ranges::fill(cells(id, row), 0);
  return row;
}

void namespace_table::remove_block(namespace_id id, std::uint32_t row) {
  cells(id, row)[0] = std::exchange(entries_[id].slab->first_free_plus_one, std::uint64_t{row} + 1);
  leave(id);
}

void namespace_table::apply(std::span<const purge_record> purges, entry& to) {
  for (const auto& each : purges)
    if (matches(each.filter, to.name->first)) {
      to.cutoff = std::max(to.cutoff, each.made_at);
      has_purged_ = true;
    }
}

std::uint64_t namespace_table::begin_purges(std::span<const purge_record> purges) {
  purges_.insert(purges_.end(), purges.begin(), purges.end());
  std::uint64_t taken = 0;
  for (const auto& [name, id] : ids_) {
    const auto before = cutoff(id);
    apply(purges, entries_[id]);
    taken += before != cutoff(id) && cutoff(id) == wall_time::max() ? entries_[id].whole_blocks : 0;
  }
  return taken;
}

void namespace_table::end_purges() {
  purges_.clear();
  has_purged_ = false;
  for (auto& each : entries_)
    each.cutoff = wall_time::min();
}

std::vector<namespace_stats> namespace_table::largest(std::size_t count) const {
  std::vector<std::pair<std::uint64_t, namespace_id>> sizes;
  sizes.reserve(ids_.size());
  for (const auto& [name, id] : ids_)
    sizes.emplace_back(entries_[id].users * name.block_bytes, id);
  std::ranges::sort(sizes, std::greater{});
  sizes.resize(std::min(count, sizes.size()));
  std::vector<namespace_stats> rows;
  for (const auto& [bytes, id] : sizes) {
    const auto& name = space(id);
    rows.push_back({name.model, name.revision, name.tenant, entries_[id].users, bytes});
  }
  return rows;
}

} // namespace towpath::kv
