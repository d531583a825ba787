#include <towpath/kv/leader/tier_stack.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <algorithm>
#include <array>

namespace towpath::kv {
namespace {

// How many unwritten blocks one search for room passes over.
constexpr std::size_t max_spared = 64;

constexpr std::size_t remembered_stores = std::size_t{1} << 21U;
constexpr std::size_t namespaces_in_stats = 100;

bool is_usable(const prefix_index& index, block_id block) {
  return index.state(block) == block_state::whole && !index.is_doomed(block);
}

} // namespace

use_kind kind_of_use(const pin_request& wanted) {
  return wanted.round == call_round::first && wanted.part[0] == 0 ? use_kind::load
                                                                  : use_kind::repeat;
}

use_kind kind_of_use(const allocate_request& wanted) {
  return wanted.round == call_round::first && wanted.part[0] == 0 ? use_kind::store
                                                                  : use_kind::repeat;
}

tier_stack::tier_stack(const leader_config& config, std::unique_ptr<eviction_policy> policy,
                       cache_counters& counters)
    : config_(config), counters_(counters),
      memory_(config.capacity, std::move(policy), {}, config.quotas) {}

void tier_stack::add(slow_tier_config config, std::unique_ptr<eviction_policy> policy) {
  config.wall_clock = config_.wall_clock;
  config.slice = config_.slice;
  hits_per_tier_.push_back(0);
  slow_.emplace_back(std::move(config), std::move(policy), memory_);
}

slow_tier* tier_stack::named(std::string_view name) {
  const auto found = std::ranges::find(slow_, name, &slow_tier::name);
  return found == slow_.end() ? nullptr : &*found;
}

status tier_stack::check_name(const std::string& name) const {
  if (name.empty())
    return {};
  std::vector<std::string> names{memory_name()};
  for (const auto& tier : slow_)
    names.push_back(tier.name());
  if (std::ranges::count(names, name) == 0)
    return fail(errc::not_found, "the node has no tier named {}; it has: {}", quote(name),
                join(names));
  return {};
}

void tier_stack::remove_block(std::size_t tier, block_id block, miss_reason why) {
  if (tier == 0)
    memory_.remove(block, why);
  else
    slow_[tier - 1].remove_block(block, why);
  signal_room();
}

bool tier_stack::scan(std::uint64_t& cursor, std::size_t rows,
                      const std::function<void(std::size_t, block_id)>& visit) const {
  for (auto tier = cursor >> 32U; tier < count(); cursor = ++tier << 32U) {
    const auto& index = index_of(tier);
    for (; static_cast<block_id>(cursor) < index.id_limit(); ++cursor) {
      if (rows-- == 0)
        return false;
      if (index.state(static_cast<block_id>(cursor)) != block_state::absent)
        visit(tier, static_cast<block_id>(cursor));
    }
  }
  return true;
}

bool tier_stack::holds(const block_key& key) const {
  return fastest_place(key) != block_state::absent;
}

bool tier_stack::offers(const block_key& key) const {
  for (std::size_t tier = 0; tier < count(); ++tier)
    if (offers(tier, index_of(tier).find(key)))
      return true;
  return false;
}

bool tier_stack::offers(std::size_t tier, block_id block) const {
  return is_usable(index_of(tier), block) && (tier == 0 || !slow_[tier - 1].is_foreign(block));
}

block_state tier_stack::fastest_place(const block_key& key) const {
  if (is_usable(memory_, memory_.find(key)))
    return block_state::whole;
  for (const auto& tier : slow_)
    if (is_usable(tier.index(), tier.index().find(key))) {
      const auto place = lookup_state(tier.source());
      return place != block_state::absent ? place : block_state::in_another_tier;
    }
  return block_state::absent;
}

bool tier_stack::is_in(const std::string& tier, const block_key& key) {
  const auto* found = named(tier);
  return tier.empty() ||
         (found != nullptr ? found->state(key) : memory_.state(memory_.find(key))) ==
             block_state::whole;
}

std::size_t tier_stack::source_of(const block_key& key, std::string_view tier) const {
  return std::ranges::find_if(slow_,
                              [&](const slow_tier& each) {
                                return (tier.empty() || tier == each.name()) && each.can_read(key);
                              }) -
         slow_.begin();
}

block_state tier_stack::state_of(const block_key& key, block_id block) const {
  const auto state = memory_.state(block);
  return state != block_state::whole && source_of(key) != slow_.size() ? block_state::whole : state;
}

/// A block that was read ahead counts for the tier that it came from, until it has been loaded.
block_state tier_stack::place_of(const block_key& key, block_id block) const {
  const bool in_memory = memory_.state(block) == block_state::whole;
  if (in_memory && (slow_.empty() || came_from_[block] == 0))
    return block_state::whole;
  const auto tier = in_memory ? came_from_[block] - 1U : source_of(key);
  return tier == slow_.size() ? block_state::absent : lookup_state(slow_[tier].source());
}

room tier_stack::make_room(const block_space& space, std::uint64_t bytes, bool spare_unwritten,
                           bool patient) {
  if (memory_.held_bytes() + bytes > memory_.capacity())
    return room::held;
  std::vector<block_id> spared;
  const std::function<duration(block_id)> idle_time = [this](block_id block) {
    return std::chrono::milliseconds{idle_.of(block)};
  };
  bool fits = false;
  while (spared.size() < max_spared) {
    const bool over_quota = bytes > memory_.allowance(space);
    if (fits = !over_quota && memory_.has_room(bytes); fits)
      break;
    const auto victim =
        over_quota ? memory_.victim_of(space) : memory_.victim_for(space, idle_time);
    if (!victim)
      break;
    const auto& key = memory_.key_of(*victim);
    if (spare_unwritten && std::ranges::any_of(slow_, [&](const slow_tier& tier) {
          return tier.should_spare(key, patient);
        })) {
      memory_.hold(spared.emplace_back(*victim));
      continue;
    }
    for (auto& tier : slow_)
      tier.on_evicted(key);
    lone_parts_.report_if_incomplete(*victim);
    age_at_eviction_.add(config_.wall_clock() - memory_.written_at(*victim));
    memory_.remove(*victim,
                   memory_.is_doomed(*victim) ? miss_reason::purged : miss_reason::evicted);
    ++counters_.evicted_blocks;
    counters_.quota_evictions += over_quota ? 1 : 0;
  }
  for (const auto block : spared)
    memory_.drop(block);
  return fits ? room::made : spared.empty() ? room::held : room::unwritten;
}

block_id tier_stack::insert(const block_key& key, namespace_id space, wall_time now) {
  const auto block = memory_.insert(key, space, now);
  idle_.set(block);
  if (slow_.empty())
    return block;
  bool stored_before = false;
  if (std::ranges::any_of(slow_, &slow_tier::only_reused)) {
    std::array<std::uint32_t, 2> bits{};
    std::memcpy(bits.data(), key.bytes.data(), sizeof bits);
    stored_tags_.ensure(remembered_stores);
    const auto tag = bits[1] | 1U;
    stored_before = std::exchange(stored_tags_[bits[0] % remembered_stores], tag) == tag;
  }
  track(block, stored_before, 0);
  return block;
}

block_id tier_stack::promote(const block_key& key, std::size_t source, block_id own) {
  auto& tier = slow_[source];
  const auto space = memory_.namespaces().enter(tier.index().space_of(own));
  const auto block = memory_.insert(key, space, tier.index().written_at(own));
  memory_.namespaces().leave(space);
  idle_.set(block);
  track(block, true, source + 1);
  tier.read(own, block);
  return block;
}

void tier_stack::track(block_id block, bool reused, std::size_t came_from) {
  reused_.ensure(block + std::size_t{1});
  came_from_.ensure(block + std::size_t{1});
  reused_[block] = reused;
  came_from_[block] = static_cast<std::uint8_t>(came_from);
}

bool tier_stack::is_filling(block_id block) const {
  return memory_.state(block) == block_state::being_stored &&
         std::ranges::any_of(slow_, [block](const auto& tier) { return tier.is_filling(block); });
}

void tier_stack::remove(const block_key& key, miss_reason why) {
  for (std::size_t tier = 0; tier < count(); ++tier)
    remove_block(tier, index_of(tier).find(key), why);
}

void tier_stack::give_away(block_id block) {
  // A flush has promised the node's own tiers, so it has to report the block all the same.
  for (auto& tier : slow_)
    tier.on_evicted(memory_.key_of(block));
  remove_block(0, block, {});
}

void tier_stack::use(const block_use& request) {
  memory_.use(request);
  curve_.on_use(request);
  for (const auto block : request.blocks)
    if (block != no_block)
      idle_.set(block);
}

void tier_stack::note_stop(std::span<const block_key> keys, std::uint32_t reason) {
  if (keys.empty() || reason > static_cast<std::uint32_t>(stop_reason::aborted))
    return;
  const auto why = static_cast<stop_reason>(reason);
  for (std::size_t tier = 0; tier < count(); ++tier)
    index_of(tier).policy().on_stop(keys, index_of(tier).find_all(keys), why);
  curve_.on_stop(keys, why);
}

void tier_stack::mark_reused(block_id block) {
  if (!slow_.empty())
    reused_[block] = true;
}

void tier_stack::write_behind(const block_request& wanted, use_kind kind) {
  for (auto& tier : slow_)
    tier.admit({wanted.keys, wanted.parent, wanted.chained != 0, kind},
               [&](block_id block) { return !tier.only_reused() || reused_[block]; });
}

void tier_stack::note_cluster_load(std::span<const block_key> keys) {
  const auto blocks = memory_.find_all(keys);
  auto held = blocks;
  std::erase(held, no_block);
  for (const auto block : held) {
    memory_.hold(block);
    mark_reused(block);
  }
  use({use_kind::load, keys, blocks});
  for (const auto block : held)
    memory_.drop(block);
  // The pin that follows writes behind, since only it knows how the keys relate.
  for (auto& tier : slow_)
    tier.admit({keys, {}, false, use_kind::load}, [](block_id) { return false; });
}

void tier_stack::count_hit(block_id block) {
  ++hits_per_tier_[slow_.empty() ? 0 : std::exchange(came_from_[block], 0)];
  ++counters_.hit_blocks;
}

void tier_stack::count_direct_hit(std::size_t source) {
  ++hits_per_tier_[source + 1];
  ++counters_.hit_blocks;
}

void tier_stack::pass_time(time_point now) {
  lone_parts_.advance(now);
  for (auto& tier : slow_) {
    const auto worth = [&tier] {
      return std::pair{tier.is_worth_waiting_for(false), tier.is_worth_waiting_for(true)};
    };
    const auto before = worth();
    tier.pass_time(now);
    if (before != worth())
      signal_room();
  }
}

void tier_stack::send_orders(bool awaited, outbox& out, time_point now) {
  // Otherwise the memory tier would free all of a purge's blocks during the next call.
  if (memory_.pending_changes() >= config_.slice)
    out.add({.order = take_order({}), .is_for_leader = true});
  for (std::size_t at = 0; at < slow_.size(); ++at) {
    slow_[at].health().set_awaited(awaited, now);
    // All orders pass the memory tier, so that they keep their order.
    for (auto& next : slow_[at].take_orders(now))
      out.add({.call = next.number,
               .order = take_order(std::move(next.locate)),
               .storage = std::move(next.order),
               .tier = at});
  }
}

time_point tier_stack::next_wakeup() const {
  auto next = lone_parts_.next_wakeup();
  for (const auto& tier : slow_)
    next = std::min(next, tier.next_wakeup());
  return next;
}

void tier_stack::keep_journal(std::vector<key_change>* journal) {
  memory_.keep_journal(journal);
  for (auto& tier : slow_)
    tier.index().keep_journal(journal);
}

void tier_stack::add_stats(cache_stats& totals) const {
  const auto add_tier = [&](tier_stats row, const prefix_index& index) {
    for (auto& each : index.namespaces().largest(namespaces_in_stats)) {
      each.tier = row.name;
      totals.namespaces.push_back(std::move(each));
    }
    for (auto& each : index.namespaces().tenants().fullest(namespaces_in_stats)) {
      each.tier = row.name;
      totals.quotas.push_back(std::move(each));
    }
    row.hit_blocks = hits_per_tier_[totals.tiers.size()];
    totals.counters.checksum_failures += row.counters ? row.counters->checksum_failures : 0;
    totals.tiers.push_back(std::move(row));
  };
  totals.policy = memory_.policy().name();
  add_tier({.name = memory_name(),
            .capacity_bytes = memory_.capacity(),
            .used_bytes = memory_.used_bytes(),
            .blocks = memory_.whole_blocks(),
            .unwritten_blocks = memory_.indexed_blocks() - memory_.whole_blocks(),
            .age_at_eviction = age_at_eviction_},
           memory_);
  for (const auto& tier : slow_) {
    add_tier(tier.stats(), tier.index());
    totals.counters.quota_evictions += tier.quota_evictions();
  }
}

} // namespace towpath::kv
