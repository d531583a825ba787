#include <towpath/kv/leader/store_queue.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

/// Whether the tier has the blocks of a store's earlier rounds, or will have if the store waits.
bool takes_earlier_rounds(const slow_tier& tier, const allocate_request& wanted, bool patient) {
  if (wanted.chained == 0 || wanted.parent.empty())
    return tier.is_worth_waiting_for(patient);
  const auto last = tier.state(wanted.parent[0]);
  return last != block_state::absent && tier.is_worth_waiting_for(patient);
}

} // namespace

status store_queue::allocate(call_id call, allocate_request wanted, bool patient, time_point now) {
  TOWPATH_CHECK(tiers_.check_name(wanted.to_tier));
  TOWPATH_CHECK(leases_.admit(call.client, wanted.keys.size()));
  if (footprint(wanted.space.block_bytes) > config_.capacity)
    return fail(errc::out_of_memory,
                "a block of {} does not fit the node's {} tier of {}; raise --memory or lower "
                "block_tokens",
                format_size(wanted.space.block_bytes), config_.tier_name,
                format_size(config_.capacity));
  if (const auto quota = config_.quotas.of(wanted.space.tenant);
      quota != 0 && footprint(wanted.space.block_bytes) > quota)
    return fail(errc::out_of_memory,
                "a block of {} does not fit the tenant's quota of {} in the {} tier; raise "
                "--tenant-quota or lower block_tokens",
                format_size(wanted.space.block_bytes), format_size(quota), config_.tier_name);
  const duration timeout = std::chrono::milliseconds{wanted.timeout_ms};
  pending_store store{call,
                      std::move(wanted),
                      now,
                      now + timeout,
                      tiers_.slow().empty() ? never : now + timeout / 2,
                      overflow_.has_members() ? now + std::min(timeout / 2, overflow::longest_wait)
                                              : never,
                      patient};
  const auto outcome = try_allocate(store, !waits_for_room_, now);
  if (outcome == attempt::answered)
    return {};
  if (!has_room_for(waiting_, store.wanted.keys.size()))
    return fail(errc::overloaded, "{} stores already wait for room", waiting_.size());
  waits_for_room_ = waits_for_room_ || outcome != attempt::waits_alone;
  waits_for_writes_ = waits_for_writes_ || outcome == attempt::waits_for_writes;
  waiting_.push_back(std::move(store));
  return {};
}

bool store_queue::waits_for_writes() const {
  return waits_for_writes_ || std::ranges::any_of(waiting_, &pending_store::waits_at_quota);
}

bool store_queue::contains(call_id call) const {
  return std::ranges::find(waiting_, call, &pending_store::call) != waiting_.end();
}

void store_queue::cancel(call_filter calls) {
  if (waiting_.remove_if([&](const pending_store& store) { return calls.matches(store.call); }) !=
      0)
    tiers_.signal_room();
}

void store_queue::on_purge(const purge_filter& filter) {
  waiting_.remove_if([&](const pending_store& store) {
    if (!matches(filter, store.wanted.space))
      return false;
    answer_purged(store);
    return true;
  });
}

void store_queue::answer_purged(const pending_store& store) {
  out_.answer(store.call,
              allocate_reply{.refused = static_cast<std::uint32_t>(store.wanted.keys.size()),
                             .purges = purges_.count()});
}

void store_queue::refuse_all(const error& reason) {
  for (const auto& store : std::exchange(waiting_, {}))
    out_.answer(store.call, reason);
}

void store_queue::apply_deadlines(time_point now) {
  waiting_.remove_if([&](const pending_store& store) {
    if (store.deadline > now)
      return false;
    waits_.add(now - store.arrived);
    out_.answer(store.call,
                fail(errc::timeout,
                     "no room for the store in time: leases hold {} of the {} tier's {}",
                     format_size(tiers_.memory().held_bytes()), config_.tier_name,
                     format_size(config_.capacity)));
    return true;
  });
}

void store_queue::serve(time_point now) {
  for (auto& store : waiting_)
    for (auto* until : {&store.spare_until, &store.pass_until})
      if (*until <= now) {
        *until = never;
        tiers_.signal_room();
      }
  if (!tiers_.take_room_signal())
    return;
  waits_for_room_ = waits_for_writes_ = false;
  for (auto store = waiting_.begin(); store != waiting_.end() && !waits_for_room_;) {
    const auto outcome = try_allocate(*store, true, now);
    waits_for_writes_ = outcome == attempt::waits_for_writes;
    waits_for_room_ = waits_for_writes_ || outcome == attempt::waits_for_room;
    if (outcome == attempt::answered)
      waits_.add(now - store->arrived);
    store = outcome == attempt::answered ? waiting_.erase(store) : std::next(store);
  }
}

/// A store that has been answered no longer has its request.
store_queue::attempt store_queue::try_allocate(pending_store& store, bool may_take_room,
                                               time_point now) {
  auto& wanted = store.wanted;
  if (purges_.has_hit(wanted)) {
    answer_purged(store);
    return attempt::answered;
  }
  auto made = claim_blocks(store, may_take_room);
  store.waits_at_quota = made.waits_for_writes && made.at_quota && !store.patient;
  if (made.waits_for_writes)
    return store.patient || made.at_quota ? attempt::waits_alone : attempt::waits_for_writes;
  if (made.waits_for_members)
    return attempt::waits_for_room;
  // No lease of another tenant is in the way of a quota, so that is not waited for.
  if (made.blocks.empty() && made.content.refused != 0 &&
      (!made.at_quota || made.content.limited != 0)) {
    if (made.content.limited != 0)
      return attempt::waits_alone;
    // Waiting helps only if someone's lease is in the way.
    const bool leases_in_the_way = tiers_.memory().held_bytes() != 0 &&
                                   wanted.round != call_round::onward && made.content.onward == 0;
    if ((leases_in_the_way || !may_take_room) &&
        made.present_bytes + footprint(wanted.space.block_bytes) <= config_.capacity)
      return attempt::waits_for_room;
  }
  if (made.blocks.empty())
    tiers_.write_behind(wanted, kind_of_use(wanted));
  made.content.purges = purges_.count();
  leases_.grant_allocation(store.call, std::move(wanted), std::move(made.blocks),
                           std::move(made.content), now);
  return attempt::answered;
}

/// How many of the leading keys a load would find, if some only on a slow tier or another node.
/// Those are not stored again.
std::size_t store_queue::count_cached(const allocate_request& wanted,
                                      std::span<const block_id> found) const {
  auto count = std::min<std::size_t>(wanted.cached, found.size());
  while (!tiers_.slow().empty() && count < found.size() &&
         tiers_.state_of(wanted.keys[count], found[count]) == block_state::whole)
    ++count;
  return count;
}

/// Whether blocks that memory has no room for may push out the store's own earlier ones.
bool store_queue::may_overflow(const pending_store& store) const {
  return store.wanted.part.size() == store.wanted.space.cells &&
         std::ranges::any_of(tiers_.slow(), [&](const slow_tier& tier) {
           return tier.is_worth_waiting_for(store.patient) && !tier.only_reused() &&
                  tier.index().capacity() > tiers_.memory().capacity();
         });
}

void store_queue::make_room(const pending_store& store, std::uint64_t bytes, claims& made) {
  const auto& space = store.wanted.space;
  made.at_quota = bytes > tiers_.memory().allowance(space);
  made.waits_for_members = !made.at_quota && store.pass_until != never && overflow_.frees(bytes);
  made.waits_for_writes =
      !made.waits_for_members &&
      tiers_.make_room(space, bytes, store.spare_until != never, store.patient) == room::unwritten;
}

store_queue::claims store_queue::claim_blocks(const pending_store& store, bool may_take_room) {
  auto& memory = tiers_.memory();
  const auto& wanted = store.wanted;
  const bool spare_unwritten = store.spare_until != never;
  auto write_bytes = leases_.write_bytes(store.call.client);
  const auto bytes = footprint(wanted.space.block_bytes);
  auto blocks = memory.find_all(wanted.keys);
  auto parent = wanted.parent.empty() || wanted.round == call_round::onward
                    ? no_block
                    : memory.find(wanted.parent[0]);
  // Held for the pass, so that making room for one block cannot evict another of the request.
  auto held = blocks;
  held.push_back(parent);
  std::erase(held, no_block);
  for (const auto block : held)
    memory.hold(block);

  claims made{.present_bytes = held.size() * bytes};
  const auto cached = count_cached(wanted, blocks);
  // A later round evicts the earlier ones. If no tier is going to have those, the store ends here,
  // so that it counts no block that it has dropped itself.
  if (wanted.round == call_round::onward)
    may_take_room = may_take_room && spare_unwritten &&
                    std::ranges::any_of(tiers_.slow(), [&](const slow_tier& tier) {
                      return takes_earlier_rounds(tier, wanted, store.patient);
                    });
  if (may_take_room) {
    // Room for all at once, so that the holes can join, and so that it waits with nothing in hand.
    const auto most = std::min(memory.capacity() - memory.held_bytes(),
                               leases_.write_allowance(write_bytes, bytes));
    const std::uint64_t missing = std::ranges::count(std::span{blocks}.subspan(cached), no_block);
    if (const auto needed = std::min(missing, most / bytes) * bytes; needed != 0)
      make_room(store, needed, made);
  }
  const auto kind = kind_of_use(wanted);
  const auto space = memory.namespaces().enter(wanted.space);
  const auto written_at = config_.wall_clock();
  for (std::size_t at = 0; at < blocks.size() && !made.waits(); ++at) {
    auto& block = blocks[at];
    if (kind != use_kind::repeat && memory.state(block) == block_state::whole)
      tiers_.mark_reused(block);
    // A key can be in a request twice, and have been inserted since the batch was looked up.
    block = block != no_block ? block : memory.find(wanted.keys[at]);
    const bool over_limit = bytes > leases_.write_allowance(write_bytes, bytes);
    if (block == no_block && at >= cached && !over_limit && may_take_room) {
      may_take_room =
          tiers_.make_room(wanted.space, bytes, spare_unwritten, store.patient) == room::made;
      made.at_quota = !may_take_room && bytes > memory.allowance(wanted.space);
      if (may_take_room) {
        block = tiers_.insert(wanted.keys[at], space, written_at);
        held.push_back(block);
      } else if (made.content.refused == 0 && may_overflow(store)) {
        made.content.onward = static_cast<std::uint32_t>(at);
      }
    }
    if (block != no_block)
      memory.adopt(block, parent);
    if (wanted.chained != 0)
      parent = block;
    if (block == no_block && at < cached)
      continue;
    if (block == no_block || (over_limit && memory.state(block) != block_state::whole)) {
      ++made.content.refused;
      made.content.limited = over_limit ? 1 : 0;
    } else if (memory.fits(block, wanted.space) && memory.claim(block, wanted.part)) {
      memory.hold(block);
      made.blocks.push_back(block);
      write_bytes += bytes;
      made.content.leased.push_back(static_cast<std::uint32_t>(at));
    }
  }
  // A store that has to wait comes by again, and must not count twice.
  if (!made.waits() && (!made.blocks.empty() || made.content.refused == 0))
    tiers_.use({kind, wanted.keys, blocks});
  for (const auto block : held)
    memory.drop(block);
  memory.namespaces().leave(space);
  if (!made.blocks.empty())
    overflow_.keep_headroom();
  return made;
}

time_point store_queue::next_wakeup() const {
  auto next = never;
  for (const auto& store : waiting_)
    next = std::min({next, store.deadline, store.spare_until, store.pass_until});
  return next;
}

void store_queue::add_stats(cache_stats& totals) const {
  totals.waiting_stores = waiting_.size();
  totals.credit_waits = waits_;
}

status store_queue::audit() const {
  if (waiting_.size() > max_waiting_calls)
    return fail(errc::internal, "the queue of stores is over its limit");
  return {};
}

} // namespace towpath::kv
