// What a slow tier holds. slow_tier_orders.cpp has the traffic with it.

#include <towpath/kv/leader/slow_tier.hpp>

#include <towpath/core/fail.hpp>

#include <algorithm>
#include <array>

namespace towpath::kv {
namespace {

// Only parents whose stores were given up stay on the list, so it is rarely full.
constexpr std::size_t max_early_children = 4096;

// The tier keeps the cells' checksums, so its index has one cell a block.
constexpr std::array<std::uint32_t, 1> whole_block{0};
constexpr std::array<std::uint64_t, 1> no_checksum{0};

} // namespace

slow_tier::slow_tier(slow_tier_config config, std::unique_ptr<eviction_policy> policy,
                     prefix_index& memory)
    : traits_(std::move(config.traits)), size_(config.size), only_reused_(config.only_reused),
      memory_(memory), index_(size_, std::move(policy), {traits_.footprint, 1}),
      health_(traits_.name, config.max_wait), capacity_(config.capacity),
      working_capacity_(capacity_), wall_clock_(std::move(config.wall_clock)) {
  if (config.found)
    restore(*config.found);
  else
    health_.on_failure(config.found.error(), false, {});
}

void slow_tier::restore(const inventory& found) {
  listed_ = true;
  for (const auto& each : found.blocks) {
    const auto& space = found.spaces[each.space];
    const auto earlier = index_.find(each.key);
    const bool unwanted = index_.state(earlier) == block_state::being_stored ||
                          matches(early_purges_, space, each.written_at);
    if (!unwanted)
      remove_block(earlier);
    const auto block = unwanted ? no_block : insert(each.key, space, each.written_at);
    if (block == no_block) {
      erasures_.push_back(each.record);
      continue;
    }
    mark_written(block, each.record);
    index_.drop(block);
  }
  early_purges_.clear();
  for (const auto& each : found.blocks) {
    const auto child = index_.find(each.key);
    const auto parent = index_.find(each.parent);
    if (child != no_block)
      index_.adopt(child, parent);
  }
}

void slow_tier::mark_written(block_id block, record_id record) {
  if (!index_.claim(block, whole_block))
    return erasures_.push_back(record);
  index_.commit(block, whole_block, no_checksum, index_.written_at(block));
  records_[block] = record;
}

/// Returns the block, held once, or none if nothing can make room.
block_id slow_tier::insert(const block_key& key, const block_space& space, wall_time written_at) {
  if (!evict_for(traits_.footprint(space)))
    return no_block;
  const auto name = index_.namespaces().enter(space);
  const auto block = index_.insert(key, name, written_at);
  index_.namespaces().leave(name);
  records_.ensure(block + std::size_t{1});
  tickets_.ensure(block + std::size_t{1});
  return block;
}

bool slow_tier::evict_for(std::uint64_t bytes) {
  if (index_.held_bytes() + bytes > working_capacity_)
    return false;
  while (index_.used_bytes() + bytes > working_capacity_ || !index_.has_room(bytes)) {
    const auto victim = index_.victim();
    if (!victim)
      return false;
    age_at_eviction_.add(wall_clock_() - index_.written_at(*victim));
    remove_block(*victim);
    ++counters_.evicted_blocks;
  }
  return true;
}

void slow_tier::remove_block(block_id block) {
  if (index_.state(block) == block_state::absent)
    return;
  if (const auto record = std::exchange(records_[block], {}); record != record_id{})
    erasures_.push_back(record);
  queued_writes_ -= std::exchange(tickets_[block], 0) != 0 ? 1 : 0;
  index_.remove(block);
}

void slow_tier::enqueue(block_id block) {
  writes_.push_back({.own = block, .ticket = tickets_[block] = ++last_ticket_});
  // A tier that takes no writes would otherwise collect void ones without end.
  if (writes_.size() > 2 * ++queued_writes_ + 1024)
    std::erase_if(writes_, [this](const job& write) { return is_void(write); });
}

void slow_tier::adopt_early_children(const block_key& key, block_id block) {
  while (const auto early = early_children_.extract(key))
    if (const auto child = index_.find(early.mapped()); child != no_block)
      index_.adopt(child, block);
}

void slow_tier::admit(const block_chain& chain, const std::function<bool(block_id)>& wanted) {
  auto blocks = index_.find_all(chain.keys);
  auto parent = chain.parent.empty() ? no_block : index_.find(chain.parent[0]);
  auto held = blocks;
  held.push_back(parent);
  std::erase(held, no_block);
  for (const auto block : held)
    index_.hold(block);
  // The stores of a request's groups run side by side, and the smaller ones end first.
  if (parent == no_block && !chain.parent.empty() && !chain.keys.empty() &&
      memory_.state(memory_.find(chain.parent[0])) == block_state::being_stored) {
    if (early_children_.size() == max_early_children)
      early_children_.clear();
    early_children_.emplace(chain.parent[0], chain.keys[0]);
  }
  bool has_room = true;
  for (std::size_t at = 0; at < blocks.size(); ++at) {
    const auto& key = chain.keys[at];
    auto& block = blocks[at];
    const auto source = block == no_block && has_room ? memory_.find(key) : no_block;
    // A key can be in a request twice.
    if (memory_.state(source) == block_state::whole && wanted(source) &&
        index_.find(key) == no_block) {
      block = insert(key, memory_.space_of(source), memory_.written_at(source));
      has_room = block != no_block;
      counters_.skipped_writes += has_room ? 0 : 1;
      if (has_room) {
        held.push_back(block);
        enqueue(block);
        adopt_early_children(key, block);
      }
    }
    if (block != no_block)
      index_.adopt(block, parent);
    if (chain.chained)
      parent = block;
  }
  index_.use({chain.kind, chain.keys, blocks});
  for (const auto block : held)
    index_.drop(block);
}

void slow_tier::admit_everything() {
  const auto lacks = [this](block_id block) {
    return memory_.state(block) == block_state::whole &&
           index_.find(memory_.key_of(block)) == no_block;
  };
  const auto fits = [this](block_id block) {
    return only_reused_ ||
           index_.used_bytes() + traits_.footprint(memory_.space_of(block)) <= working_capacity_;
  };
  std::vector<bool> seen(memory_.id_limit());
  memory_.each_block([&](block_id last) {
    std::vector<block_key> keys;
    auto block = last;
    for (; !seen[block] && lacks(block); block = memory_.parent_of(block)) {
      seen[block] = true;
      keys.push_back(memory_.key_of(block));
    }
    std::ranges::reverse(keys);
    if (!keys.empty())
      admit({keys, {&memory_.key_of(block), block == no_block ? 0U : 1U}}, fits);
  });
}

void slow_tier::on_evicted(const block_key& key) {
  const auto block = index_.find(key);
  if (block == no_block || tickets_[block] == 0)
    return;
  remove_block(block);
  ++counters_.skipped_writes;
}

void slow_tier::read(block_id own, block_id into) {
  index_.hold(own);
  memory_.hold(into);
  memory_.claim(into, all_cells(memory_.space_of(into)));
  filling_.ensure(into + std::size_t{1});
  filling_[into] = true;
  bytes_to_read_ += index_.space_of(own).block_bytes;
  reads_.push_back({own, into});
}

std::size_t slow_tier::purge(std::span<const purge_record> purges) {
  for (const auto& each : purges)
    if (!listed_ && std::ranges::count(early_purges_, each) == 0)
      early_purges_.push_back(each);
  std::size_t count = 0;
  for (const auto block : index_.find_purged(purges)) {
    count += index_.state(block) == block_state::whole ? 1 : 0;
    remove_block(block);
  }
  return count;
}

tier_stats slow_tier::stats() const {
  return {.name = traits_.name,
          .capacity_bytes = capacity_,
          .used_bytes = index_.used_bytes(),
          .blocks = index_.whole_blocks(),
          .unwritten_blocks = index_.indexed_blocks() - index_.whole_blocks(),
          .problem = health_.failing() ? health_.problem().message : "",
          .counters = counters_,
          .age_at_eviction = age_at_eviction_};
}

status slow_tier::audit(std::map<block_id, std::uint32_t>& memory_holds) const {
  std::map<block_id, std::uint32_t> holds;
  const auto count = [&](const job& each) {
    ++holds[each.own];
    if (each.into != no_block)
      ++memory_holds[each.into];
  };
  std::ranges::for_each(reads_, count);
  for (const auto& [number, order] : in_flight_)
    std::ranges::for_each(order.jobs, count);
  std::size_t queued = 0;
  for (const auto& write : writes_) {
    queued += is_void(write) ? 0 : 1;
    if (!is_void(write) && index_.state(write.own) != block_state::being_stored)
      return fail(errc::internal, "the {} tier has a write queued for a block that needs none",
                  name());
  }
  if (queued != queued_writes_ || in_flight_.size() > traits_.max_orders())
    return fail(errc::internal, "the {} tier miscounts its writes, or has too many orders", name());
  return index_.audit(holds);
}

} // namespace towpath::kv
