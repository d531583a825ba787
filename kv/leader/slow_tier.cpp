// What a slow tier holds. slow_tier_orders.cpp has the traffic with it,
// slow_tier_flushes.cpp the flushes and what they report, and slow_tier_sharing.cpp what other
// nodes write to it.

#include <towpath/kv/leader/slow_tier.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/kv/tiers/inventory_fit.hpp>

#include <algorithm>
#include <array>

namespace towpath::kv {
namespace {

// Only parents whose stores were given up stay on the list, so it is rarely full.
constexpr std::size_t max_early_children = 4096;

// The tier keeps the cells' checksums, so its index has one cell a block.
constexpr std::array<std::uint32_t, 1> whole_block{0};
constexpr std::array<std::uint64_t, 1> no_checksum{0};

// Patient stores stop waiting for a tier that has answered nothing for this long, or for its
// `wait`.
constexpr duration min_stall = std::chrono::seconds{1};

// Nodes that share a tier may have clocks that are this far apart.
constexpr std::chrono::seconds clock_tolerance{5};

} // namespace

slow_tier::slow_tier(slow_tier_config config, std::unique_ptr<eviction_policy> policy,
                     prefix_index& memory)
    : traits_(std::move(config.traits)), size_(config.size), only_reused_(config.only_reused),
      memory_(memory),
      index_(size_, std::move(policy), {traits_.footprint, 1}, std::move(config.quotas)),
      health_(traits_.name, config.max_wait), capacity_(config.capacity),
      working_capacity_(capacity_), flushed_at_(config.wall_clock()),
      longest_stall_(std::max(config.max_wait, min_stall)),
      wall_clock_(std::move(config.wall_clock)), slice_(config.slice) {
  if (config.found) {
    restore(*config.found);
    return;
  }
  ++counters_.failures;
  health_.on_failure(config.found.error(), false, {});
}

void slow_tier::restore(const inventory& found) {
  listed_ = true;
  const auto now = wall_clock_();
  const auto kept = newest_that_fit(found, traits_, working_capacity_, quotas());
  std::uint64_t undated = 0;
  for (std::size_t at = 0; at < found.blocks.size(); ++at) {
    const auto& each = found.blocks[at];
    const auto& space = found.spaces[each.space];
    const auto earlier = index_.find(each.key);
    const bool is_undated = each.written_at > now + clock_tolerance;
    const auto takes = [&space](const purge_filter& filter) { return matches(filter, space); };
    const bool unwanted = !kept[at] || index_.state(earlier) == block_state::being_stored ||
                          matches(early_purges_, space, each.written_at) ||
                          (is_undated && std::ranges::any_of(early_undated_purges_, takes));
    if (!unwanted)
      remove_block(earlier);
    undated += is_undated ? 1 : 0;
    const auto block =
        unwanted ? no_block : insert(each.key, space, is_undated ? now : each.written_at);
    if (block == no_block) {
      erasures_.push_back(each.record);
      continue;
    }
    mark_written(block, each.record);
    index_.drop(block);
  }
  early_purges_.clear();
  early_undated_purges_.clear();
  if (undated != 0) {
    undated_ = now;
    note_warning("times_in_the_future", name(),
                 fmt::format("{} blocks of the {} tier have times in the future, and count as "
                             "written now; check the clocks of the nodes that write to it",
                             undated, name()),
                 undated);
  }
  if (const std::uint64_t dropped = std::count(kept.begin(), kept.end(), false); dropped != 0) {
    counters_.evicted_blocks += dropped;
    note_warning("tier_over_its_size", name(),
                 fmt::format("the {} tier held more than its {} or a tenant's quota, so {} of its "
                             "oldest blocks were "
                             "evicted; nodes that share a tier each need a size for all of it",
                             name(), format_size(working_capacity_), dropped),
                 dropped);
  }
  for (const auto& each : found.blocks) {
    const auto child = index_.find(each.key);
    const auto parent = index_.find(each.parent);
    if (child != no_block)
      index_.adopt(child, parent);
  }
}

void slow_tier::mark_written(block_id block, record_id record) {
  if (!index_.claim(block, whole_block) ||
      !index_.commit(block, whole_block, no_checksum, index_.written_at(block)))
    return erase(record);
  records_[block] = record;
  if (is_shared())
    sharing_.blocks[block].seen_in = sharing_.listings;
}

void slow_tier::erase(record_id record) {
  erasures_.push_back(record);
  if (is_refreshing())
    sharing_.erased.insert(record);
}

/// Returns the block, held once, or none if nothing can make room.
block_id slow_tier::insert(const block_key& key, const block_space& space, wall_time written_at) {
  if (!evict_for_quota(space) || !evict_for(traits_.footprint(space), &space))
    return no_block;
  const auto name = index_.namespaces().enter(space);
  const auto block = index_.insert(key, name, written_at);
  index_.namespaces().leave(name);
  records_.ensure(block + std::size_t{1});
  tickets_.ensure(block + std::size_t{1});
  if (is_shared()) {
    sharing_.blocks.ensure(block + std::size_t{1});
    sharing_.blocks[block] = {};
  }
  return block;
}

bool slow_tier::evict_for_quota(const block_space& space) {
  for (; traits_.footprint(space) > index_.allowance(space); ++quota_evictions_) {
    const auto victim = index_.victim_of(space);
    if (!victim)
      return false;
    evict(*victim);
  }
  return true;
}

bool slow_tier::evict_for(std::uint64_t bytes, const block_space* space) {
  if (index_.held_bytes() + bytes > working_capacity_)
    return false;
  while (index_.used_bytes() + bytes > working_capacity_ || !index_.has_room(bytes)) {
    const auto age = [this](block_id block) { return wall_clock_() - index_.written_at(block); };
    const auto victim = space != nullptr ? index_.victim_for(*space, age) : index_.victim();
    if (!victim)
      return false;
    evict(*victim);
  }
  return true;
}

void slow_tier::evict(block_id block) {
  age_at_eviction_.add(wall_clock_() - index_.written_at(block));
  evicted_since_flush_ += index_.written_at(block) > flushed_at_ && !is_foreign(block) ? 1 : 0;
  remove_block(block, index_.is_doomed(block) ? miss_reason::purged : miss_reason::evicted);
  ++counters_.evicted_blocks;
}

void slow_tier::remove_block(block_id block, miss_reason why) {
  if (index_.state(block) == block_state::absent)
    return;
  if (const auto record = std::exchange(records_[block], {}); record != record_id{})
    erase(record);
  queued_writes_ -= std::exchange(tickets_[block], 0) != 0 ? 1 : 0;
  index_.remove(block, why);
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
    const auto source = block == no_block ? memory_.find(key) : no_block;
    // A key can be in a request twice.
    if (memory_.state(source) == block_state::whole && wanted(source) &&
        index_.find(key) == no_block) {
      const auto& space = memory_.space_of(source);
      if (has_room && traits_.footprint(space) > working_capacity_)
        note_no_room(space, fmt::format("it can hold {}; raise its size, or free its file system",
                                        format_size(working_capacity_)));
      block = has_room ? insert(key, space, memory_.written_at(source)) : no_block;
      has_room = block != no_block;
      if (has_room) {
        held.push_back(block);
        left_out_.erase(key);
        enqueue(block);
        adopt_early_children(key, block);
      } else {
        leave_out(key);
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
  std::vector<block_id> blocks;
  memory_.each_block([&blocks](block_id block) { blocks.push_back(block); });
  admit_with_ancestors(blocks, only_reused_);
}

void slow_tier::admit_with_ancestors(std::span<const block_id> blocks, bool may_evict) {
  const auto lacks = [this](block_id block) {
    return memory_.state(block) == block_state::whole &&
           index_.find(memory_.key_of(block)) == no_block;
  };
  const auto fits = [this, may_evict](block_id block) {
    return may_evict ||
           index_.used_bytes() + traits_.footprint(memory_.space_of(block)) <= working_capacity_;
  };
  std::vector<bool> seen(memory_.id_limit());
  for (const auto last : blocks) {
    std::vector<block_key> keys;
    auto block = last;
    for (; !seen[block] && lacks(block); block = memory_.parent_of(block)) {
      seen[block] = true;
      keys.push_back(memory_.key_of(block));
    }
    std::ranges::reverse(keys);
    if (!keys.empty())
      admit({keys, {&memory_.key_of(block), block == no_block ? 0U : 1U}}, fits);
  }
}

void slow_tier::on_evicted(const block_key& key) {
  if (const auto left = left_out_.extract(key); left && !left.mapped())
    if (const auto source = memory_.find(key); source != no_block)
      lose(memory_.space_of(source), true);
  const auto block = index_.find(key);
  if (block == no_block || tickets_[block] == 0)
    return;
  lose(index_.space_of(block), false);
  remove_block(block);
  ++counters_.skipped_writes;
  ++unlogged_losses_;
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
    if ((!listed_ || is_refreshing()) && std::ranges::count(early_purges_, each) == 0)
      early_purges_.push_back(each);
  return index_.begin_purges(purges);
}

std::vector<block_key> slow_tier::purge_undated(std::span<const purge_record> purges) {
  for (const auto& each : purges)
    if (!listed_ && std::ranges::count(early_undated_purges_, each.filter) == 0)
      early_undated_purges_.push_back(each.filter);
  std::vector<block_key> keys;
  if (!undated_)
    return keys;
  index_.each_block([&](block_id block) {
    if (index_.written_at(block) == *undated_ &&
        matches(purges, index_.space_of(block), wall_time::min())) {
      keys.push_back(index_.key_of(block));
      remove_block(block, miss_reason::purged);
    }
  });
  return keys;
}

void slow_tier::correct_times(const std::function<wall_time(wall_time)>& corrected) {
  index_.correct_times(corrected);
  flushed_at_ = corrected(flushed_at_);
  if (undated_)
    undated_ = corrected(*undated_);
}

tier_stats slow_tier::stats() const {
  const auto problem = health_.failing() ? health_.problem().message
                       : capacity_ == 0  ? "the " + name() + " tier has no room at all"
                                         : no_room_;
  return {.name = traits_.name,
          .capacity_bytes = capacity_,
          .used_bytes = index_.used_bytes(),
          .blocks = index_.whole_blocks(),
          .unwritten_blocks = index_.indexed_blocks() - index_.whole_blocks(),
          .problem = problem,
          .counters = counters_,
          .age_at_eviction = age_at_eviction_,
          .shared_as = traits_.shared_as};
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
