#include <towpath/kv/leader/prefix_index.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/key_contents.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

// Any other value of a cell is its sealed checksum.
constexpr std::uint64_t empty_cell = 0;
constexpr std::uint64_t claimed_cell = 1;

// As many cache misses as a core can have in flight.
constexpr std::size_t prefetch_batch = 16;

// Without these limits, the blocks of tenants that have gone would keep the others out for ever.
constexpr std::uint64_t large_share = 4;
constexpr duration protected_for = std::chrono::minutes{10};

} // namespace

prefix_index::prefix_index(std::uint64_t capacity, std::unique_ptr<eviction_policy> policy,
                           index_costs costs, tier_quotas quotas)
    : capacity_(capacity), costs_(costs), policy_(std::move(policy)),
      namespaces_(costs.max_cells, std::move(quotas)) {
  rows_.ensure(1);
}

block_id prefix_index::find(const block_key& key) const {
  return keys_.find(key, [&](block_id block) { return rows_[block].key == key; });
}

std::vector<block_id> prefix_index::find_all(std::span<const block_key> keys) const {
  std::vector<block_id> blocks(keys.size());
  for (std::size_t at = 0; at < keys.size() + 2 * prefetch_batch; ++at) {
    if (at < keys.size())
      keys_.prefetch(keys[at]);
    if (const auto behind = at - prefetch_batch; behind < keys.size())
      keys_.find(keys[behind], [this](block_id block) {
        __builtin_prefetch(&rows_[block]);
        return true;
      });
    if (const auto behind = at - 2 * prefetch_batch; behind < keys.size())
      blocks[behind] = find(keys[behind]);
  }
  return blocks;
}

block_state prefix_index::state(block_id block) const {
  if (rows_[block].stage != life::indexed)
    return block_state::absent;
  return rows_[block].missing_cells == 0 ? block_state::whole : block_state::being_stored;
}

bool prefix_index::fits(block_id block, const block_space& space) const {
  const auto& own = space_of(block);
  return own.block_bytes == space.block_bytes && own.cells == space.cells;
}

void prefix_index::hold(block_id block) {
  if (rows_[block].holds++ == 0) {
    held_bytes_ += bytes_of(block);
    settle(block);
  }
}

void prefix_index::drop(block_id block) {
  if (--rows_[block].holds == 0) {
    held_bytes_ -= bytes_of(block);
    settle(block);
  }
}

block_id prefix_index::insert(const block_key& key, namespace_id space, wall_time now) {
  auto block = first_free_;
  if (block == no_block) {
    block = static_cast<block_id>(rows_.size());
    rows_.ensure(block + std::size_t{1});
  }
  first_free_ = rows_[block].parent;
  rows_[block] = {.key = key,
                  .written_at = now,
                  .holds = 1,
                  .space = space,
                  .cell_row = namespaces_.add_block(space),
                  .missing_cells = static_cast<std::uint16_t>(
                      std::min(namespaces_.space(space).cells, costs_.max_cells)),
                  .stage = life::indexed};
  keys_.insert(key, block);
  policy_->on_insert(block);
  changes_.push_back({block, bytes_of(block)});
  used_bytes_ += bytes_of(block);
  held_bytes_ += bytes_of(block);
  ++blocks_;
  if (auto* account = namespaces_.account(space))
    account->used_bytes += bytes_of(block);
  // Another tier may still have had it.
  if (is_doomed(block))
    sweep_at_ = std::min(sweep_at_, block);
  return block;
}

std::optional<block_id>
prefix_index::victim_for(const block_space& space,
                         const std::function<duration(block_id)>& idle_time) {
  const auto chosen = victim();
  if (!chosen || namespaces_.account(rows_[*chosen].space) == nullptr ||
      space_of(*chosen).tenant == space.tenant ||
      namespaces_.tenants().used_bytes(space.tenant) < capacity_ / large_share ||
      idle_time(*chosen) >= protected_for)
    return chosen;
  return victim_of(space).value_or(*chosen);
}

std::optional<block_id> prefix_index::victim_of(const block_space& space) {
  if (stranded_ != no_block && space_of(stranded_).tenant == space.tenant)
    return stranded_;
  return namespaces_.tenants().victim(space.tenant, *policy_);
}

void prefix_index::adopt(block_id child, block_id parent) {
  if (parent == no_block || parent == child || rows_[rows_[child].parent].stage == life::indexed)
    return;
  if (rows_[child].children != 0)
    for (auto above = parent; above != no_block; above = rows_[above].parent)
      if (above == child)
        return;
  orphan(child);
  rows_[child].parent = parent;
  ++rows_[parent].children;
  settle(parent);
}

void prefix_index::remove(block_id block, miss_reason why) {
  auto& self = rows_[block];
  if (self.stage != life::indexed)
    return;
  keys_.erase(self.key, block);
  count_whole(self, -1, why);
  self.stage = life::removed;
  orphan(block);
  settle(block);
}

bool prefix_index::claim(block_id block, std::span<const std::uint32_t> part) {
  if (state(block) != block_state::being_stored)
    return false;
  const auto all = cells(block);
  const auto has = [&](std::uint64_t value) {
    return std::ranges::any_of(part, [&](std::uint32_t cell) { return all[cell] == value; });
  };
  if (has(claimed_cell) || !has(empty_cell))
    return false;
  // Nobody reads a block that is not whole, so cells that have bytes can be written again.
  for (const auto cell : part)
    if (std::exchange(all[cell], claimed_cell) != empty_cell)
      ++rows_[block].missing_cells;
  return true;
}

bool prefix_index::commit(block_id block, std::span<const std::uint32_t> part,
                          std::span<const std::uint64_t> checksums, wall_time now) {
  if (is_doomed(block))
    remove(block);
  auto& self = rows_[block];
  if (self.stage != life::indexed)
    return false;
  const auto all = cells(block);
  for (std::size_t at = 0; at < part.size(); ++at)
    all[part[at]] = seal(checksums[at]);
  self.missing_cells = static_cast<std::uint16_t>(self.missing_cells - part.size());
  self.written_at = now;
  count_whole(self, 1);
  return true;
}

void prefix_index::abandon(block_id block, std::span<const std::uint32_t> part) {
  const auto all = cells(block);
  for (const auto cell : part)
    all[cell] = empty_cell;
  if (std::ranges::all_of(all, [](std::uint64_t cell) { return cell == empty_cell; }))
    remove(block);
}

std::uint64_t prefix_index::bytes_of(block_id block) const {
  return costs_.footprint(space_of(block));
}

void prefix_index::count_whole(const row& self, int change, miss_reason why) {
  if (self.missing_cells != 0)
    return;
  whole_blocks_ += change;
  namespaces_.count_whole(self.space, change);
  if (journal_ != nullptr)
    journal_->push_back({self.key, why});
}

std::uint64_t prefix_index::begin_purges(std::span<const purge_record> purges) {
  sweep_at_ = 1;
  return namespaces_.begin_purges(purges);
}

void prefix_index::end_purges() {
  sweep_at_ = no_block;
  namespaces_.end_purges();
}

block_id prefix_index::next_doomed(std::size_t& rows) {
  for (; rows != 0 && !has_swept(); --rows, ++sweep_at_)
    if (is_doomed(sweep_at_))
      return sweep_at_++;
  return no_block;
}

void prefix_index::orphan(block_id block) {
  const auto parent = std::exchange(rows_[block].parent, no_block);
  if (parent == no_block || --rows_[parent].children != 0)
    return;
  settle(parent);
  if (rows_[parent].evictable && needs_descendants(rows_[parent].key))
    stranded_ = parent;
}

/// Brings a block's standing in line with its holds and children.
void prefix_index::settle(block_id block) {
  auto& self = rows_[block];
  const bool evictable = self.stage == life::indexed && self.holds == 0 && self.children == 0;
  if (std::exchange(self.evictable, evictable) != evictable) {
    policy_->set_evictable(block, evictable);
    if (auto* account = namespaces_.account(self.space))
      namespaces_.tenants().set_evictable(*account, block, evictable);
  }
  if (!evictable && stranded_ == block)
    stranded_ = no_block;
  // Eviction follows a chain upwards, so these are the next rows that it needs.
  if (evictable) {
    keys_.prefetch(self.key);
    __builtin_prefetch(&rows_[self.parent]);
  }
  if (self.stage == life::removed && self.holds == 0) {
    used_bytes_ -= bytes_of(block);
    --blocks_;
    if (auto* account = namespaces_.account(self.space))
      account->used_bytes -= bytes_of(block);
    namespaces_.remove_block(self.space, self.cell_row);
    changes_.push_back({block});
    self.stage = life::tombstone;
  }
  if (self.stage == life::tombstone && self.children == 0) {
    self.stage = life::free;
    self.parent = std::exchange(first_free_, block);
  }
}

status prefix_index::audit(const std::map<block_id, std::uint32_t>& holds) const {
  std::vector<std::uint32_t> children(rows_.size());
  std::uint64_t used = 0;
  std::uint64_t held = 0;
  std::uint64_t whole = 0;
  std::size_t indexed = 0;
  std::map<const tenant_account*, std::pair<std::uint64_t, std::size_t>> tenants;
  for (block_id block = 1; block < rows_.size(); ++block) {
    const auto& self = rows_[block];
    const auto expected = holds.find(block);
    if (self.holds != (expected == holds.end() ? 0 : expected->second))
      return fail(errc::internal, "block {} is held {} times, which its leases do not add up to",
                  block, self.holds);
    if (self.stage == life::free || self.stage == life::tombstone)
      continue;
    used += bytes_of(block);
    held += self.holds != 0 ? bytes_of(block) : 0;
    if (const auto* account = namespaces_.account(self.space)) {
      tenants[account].first += bytes_of(block);
      tenants[account].second += self.evictable ? 1 : 0;
    }
    if (self.stage == life::removed)
      continue;
    ++indexed;
    ++children[self.parent];
    whole += self.missing_cells == 0 ? 1 : 0;
    const auto missing =
        std::ranges::count_if(cells(block), [](auto cell) { return cell <= claimed_cell; });
    if (find(self.key) != block || missing != self.missing_cells ||
        self.evictable != (self.holds == 0 && self.children == 0))
      return fail(errc::internal, "block {} is lost, miscounts its parts, or is wrongly evictable",
                  block);
  }
  for (block_id block = 1; block < rows_.size(); ++block)
    if (rows_[block].children != children[block])
      return fail(errc::internal, "block {} miscounts its children", block);
  for (const auto& [account, counted] : tenants)
    if (counted != std::pair{account->used_bytes, account->evictable.size()} ||
        account->used_bytes > account->quota)
      return fail(errc::internal, "a tenant is miscounted, or over its quota");
  if (used != used_bytes_ || held != held_bytes_ || whole != whole_blocks_ ||
      indexed != keys_.size())
    return fail(errc::internal, "the index's totals do not match its blocks");
  if (used > capacity_ || rows_.size() > block_id_limit(capacity_) || namespaces_.size() > blocks_)
    return fail(errc::internal,
                "the index is over its budget: {} of {} bytes, {} rows, {} namespaces", used,
                capacity_, rows_.size(), namespaces_.size());
  return {};
}

} // namespace towpath::kv
