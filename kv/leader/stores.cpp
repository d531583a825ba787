// Taking blocks into the memory tier, and passing them on to the slower ones.

#include <towpath/kv/leader/leader_state.hpp>

#include <towpath/core/fail.hpp>

#include <algorithm>
#include <array>

namespace towpath::kv {
namespace {

// How many unwritten blocks one search for room passes over.
constexpr std::size_t max_spared = 64;

constexpr std::size_t remembered_stores = std::size_t{1} << 21U;

} // namespace

/// What one pass over a store's keys came to.
struct leader_state::allocation {
  lease lent;
  reply content;
  /// Of the request's blocks that exist, which its own store cannot evict.
  std::uint64_t present_bytes = 0;
  bool waits_for_writes = false;
};

void leader_state::allocate(waiting_call call, time_point now) {
  const auto patient_until = tiers_.empty() ? never : now + (call.deadline - now) / 2;
  pending_store store{std::move(call), patient_until, now};
  const auto outcome = try_allocate(store, !queue_waits_for_room_, now);
  if (outcome == attempt::answered)
    return;
  if (const auto admitted = admit_waiting(store.wanted); !admitted)
    return refuse(store.client, store.call, admitted.error());
  queue_waits_for_room_ = queue_waits_for_room_ || outcome != attempt::waits_for_own_limit;
  queue_waits_for_writes_ = queue_waits_for_writes_ || outcome == attempt::waits_for_writes;
  stores_.push_back(std::move(store));
}

void leader_state::serve_stores(time_point now) {
  for (auto& store : stores_)
    if (store.patient_until <= now) {
      store.patient_until = never;
      queue_may_move_ = true;
    }
  if (!std::exchange(queue_may_move_, false))
    return;
  queue_waits_for_room_ = queue_waits_for_writes_ = false;
  for (auto store = stores_.begin(); store != stores_.end() && !queue_waits_for_room_;) {
    const auto outcome = try_allocate(*store, true, now);
    queue_waits_for_writes_ = outcome == attempt::waits_for_writes;
    queue_waits_for_room_ = queue_waits_for_writes_ || outcome == attempt::waits_for_room;
    if (outcome == attempt::answered)
      credit_waits_.add(now - store->arrived);
    store = outcome == attempt::answered ? stores_.erase(store) : std::next(store);
  }
}

leader_state::attempt leader_state::try_allocate(const pending_store& store, bool may_take_room,
                                                 time_point now) {
  const auto& wanted = store.wanted;
  if (was_purged(wanted)) {
    answer(store.client, store.call, {.refused = static_cast<std::uint32_t>(wanted.keys.size())});
    return attempt::answered;
  }
  auto made = claim_blocks(wanted, clients_.at(store.client).write_bytes, may_take_room,
                           store.patient_until != never);
  if (made.waits_for_writes)
    return attempt::waits_for_writes;
  if (made.lent.blocks.empty() && made.content.refused != 0) {
    if (made.content.limited != 0)
      return attempt::waits_for_own_limit;
    // Waiting helps only if someone's lease is in the way.
    const bool leases_in_the_way =
        index_.held_bytes() != 0 && wanted.round != call_round::onward && made.content.onward == 0;
    if ((leases_in_the_way || !may_take_room) &&
        made.present_bytes + footprint(wanted.space.block_bytes) <= index_.capacity())
      return attempt::waits_for_room;
  }
  if (made.lent.blocks.empty())
    write_behind(wanted, kind_of_use(wanted));
  else if (!tiers_.empty())
    made.lent.store = std::make_unique<request>(wanted);
  made.lent.moved_bytes = part_bytes(wanted, made.lent.blocks.size());
  grant(store.client, store.call, std::move(made.lent), std::move(made.content), now);
  return attempt::answered;
}

/// How many of the leading keys a load would find, if some only on a slow tier or another node.
/// Those are not stored again.
std::size_t leader_state::count_cached(const request& wanted,
                                       std::span<const block_id> found) const {
  auto count = std::min<std::size_t>(wanted.cached, found.size());
  while (!tiers_.empty() && count < found.size() &&
         (index_.state(found[count]) == block_state::whole ||
          source_of(wanted.keys[count]) != tiers_.size()))
    ++count;
  return count;
}

/// Whether blocks that memory has no room for may push out the store's own earlier ones.
bool leader_state::may_overflow(const request& wanted) const {
  return wanted.part.size() == wanted.space.cells &&
         std::ranges::any_of(tiers_, [this](const slow_tier& tier) {
           return tier.health().is_worth_waiting_for() && !tier.only_reused() &&
                  tier.index().capacity() > index_.capacity();
         });
}

leader_state::allocation leader_state::claim_blocks(const request& wanted,
                                                    std::uint64_t write_bytes, bool may_take_room,
                                                    bool patient) {
  const auto bytes = footprint(wanted.space.block_bytes);
  auto blocks = index_.find_all(wanted.keys);
  auto parent = wanted.parent.empty() || wanted.round == call_round::onward
                    ? no_block
                    : index_.find(wanted.parent[0]);
  // Held for the pass, so that making room for one block cannot evict another of the request.
  auto held = blocks;
  held.push_back(parent);
  std::erase(held, no_block);
  for (const auto block : held)
    index_.hold(block);

  allocation made{.lent = {.part = wanted.part}, .present_bytes = held.size() * bytes};
  const auto cached = count_cached(wanted, blocks);
  if (may_take_room) {
    // Room for all at once, so that the holes can join, and so that it waits with nothing in hand.
    const auto limit = config_.client_write_limit;
    const auto most =
        std::min(index_.capacity() - index_.held_bytes(),
                 write_bytes == 0 ? std::max(limit, bytes) : limit - std::min(limit, write_bytes));
    const std::uint64_t missing = std::ranges::count(std::span{blocks}.subspan(cached), no_block);
    const auto needed = std::min(missing, most / bytes) * bytes;
    made.waits_for_writes = needed != 0 && make_room(needed, patient) == room::unwritten;
  }
  const auto kind = kind_of_use(wanted);
  const auto space = index_.namespaces().enter(wanted.space);
  const auto written_at = config_.wall_clock();
  for (std::size_t at = 0; at < blocks.size() && !made.waits_for_writes; ++at) {
    auto& block = blocks[at];
    if (kind != use_kind::repeat && index_.state(block) == block_state::whole)
      mark_reused(block, true);
    // A key can be in a request twice, and have been inserted since the batch was looked up.
    block = block != no_block ? block : index_.find(wanted.keys[at]);
    const auto writing = write_bytes + made.lent.write_bytes;
    const bool over_limit = writing != 0 && writing + bytes > config_.client_write_limit;
    if (block == no_block && at >= cached && !over_limit && may_take_room) {
      may_take_room = make_room(bytes, patient) == room::made;
      if (may_take_room) {
        block = index_.insert(wanted.keys[at], space, written_at);
        held.push_back(block);
        note_stored(block);
      } else if (made.content.refused == 0 && may_overflow(wanted)) {
        made.content.onward = static_cast<std::uint32_t>(at);
      }
    }
    if (block != no_block)
      index_.adopt(block, parent);
    if (wanted.chained != 0)
      parent = block;
    if (block == no_block && at < cached)
      continue;
    if (block == no_block || (over_limit && index_.state(block) != block_state::whole)) {
      ++made.content.refused;
      made.content.limited = over_limit ? 1 : 0;
    } else if (index_.fits(block, wanted.space) && index_.claim(block, wanted.part)) {
      index_.hold(block);
      made.lent.blocks.push_back(block);
      made.lent.write_bytes += bytes;
      made.content.leased.push_back(static_cast<std::uint32_t>(at));
    }
  }
  // A store that has to wait comes by again, and must not count twice.
  if (!made.waits_for_writes && (!made.lent.blocks.empty() || made.content.refused == 0))
    index_.use({kind, wanted.keys, blocks});
  for (const auto block : held)
    index_.drop(block);
  index_.namespaces().leave(space);
  return made;
}

leader_state::room leader_state::make_room(std::uint64_t bytes, bool patient) {
  if (index_.held_bytes() + bytes > index_.capacity())
    return room::held;
  std::vector<block_id> spared;
  while (!index_.has_room(bytes) && spared.size() < max_spared) {
    const auto victim = index_.victim();
    if (!victim)
      break;
    const auto& key = index_.key_of(*victim);
    if (patient && std::ranges::any_of(tiers_, [&key](const slow_tier& tier) {
          return tier.health().is_worth_waiting_for() &&
                 tier.state(key) == block_state::being_stored;
        })) {
      index_.hold(spared.emplace_back(*victim));
      continue;
    }
    for (auto& tier : tiers_)
      tier.on_evicted(key);
    age_at_eviction_.add(config_.wall_clock() - index_.written_at(*victim));
    index_.remove(*victim);
    ++counters_.evicted_blocks;
  }
  for (const auto block : spared)
    index_.drop(block);
  return index_.has_room(bytes) ? room::made : spared.empty() ? room::held : room::unwritten;
}

status leader_state::commit(channel_id client, std::uint64_t call, const request& wanted) {
  const auto& leases = clients_.at(client).leases;
  const auto found = leases.find(wanted.lease);
  if (found == leases.end() || found->second.quarantined || stopping_) {
    refuse(client, call,
           stopping_ ? fail(errc::peer_lost, "the node is stopping")
                     : fail(errc::stale_handle,
                            "the store's lease has ended: it was released, or the client was "
                            "silent for over {}",
                            format_duration(config_.lease_timeout)));
    end_lease(client, wanted.lease);
    return {};
  }
  const auto& lent = found->second;
  const auto width = lent.part.size();
  if (width == 0 || wanted.checksums.size() != lent.blocks.size() * width)
    return fail(errc::protocol, "a commit does not match its lease");
  const auto written_at = config_.wall_clock();
  reply content;
  for (std::size_t at = 0; at < lent.blocks.size(); ++at)
    ++(index_.commit(lent.blocks[at], lent.part,
                     std::span{wanted.checksums}.subspan(at * width, width), written_at)
           ? content.blocks
           : content.refused);
  counters_.stored_blocks += content.blocks;
  if (lent.store)
    write_behind(*lent.store, kind_of_use(*lent.store));
  announce_changes(now_);
  directory_.when_announced([this, client, call, content] { answer(client, call, content); }, now_);
  end_lease(client, wanted.lease, true);
  return {};
}

void leader_state::mark_reused(block_id block, bool reused) {
  if (tiers_.empty())
    return;
  reused_.ensure(block + std::size_t{1});
  came_from_.ensure(block + std::size_t{1});
  reused_[block] = reused;
}

void leader_state::note_stored(block_id block) {
  if (tiers_.empty())
    return;
  mark_reused(block, false);
  came_from_[block] = 0;
  if (std::ranges::none_of(tiers_, &slow_tier::only_reused))
    return;
  std::array<std::uint32_t, 2> bits{};
  std::memcpy(bits.data(), index_.key_of(block).bytes.data(), sizeof bits);
  stored_tags_.ensure(remembered_stores);
  const auto tag = bits[1] | 1U;
  mark_reused(block, std::exchange(stored_tags_[bits[0] % remembered_stores], tag) == tag);
}

void leader_state::write_behind(const request& wanted, use_kind kind) {
  for (auto& tier : tiers_)
    tier.admit({wanted.keys, wanted.parent, wanted.chained != 0, kind},
               [&](block_id block) { return !tier.only_reused() || reused_[block]; });
}

} // namespace towpath::kv
