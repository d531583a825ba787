#include <towpath/kv/leader_state.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/kv/footprint.hpp>
#include <towpath/kv/limits.hpp>

namespace towpath::kv {
namespace {

constexpr std::size_t max_leases_a_client = 16384;
constexpr std::size_t max_leased_blocks_a_client = 4 * max_blocks_a_call;
constexpr std::size_t max_waiting_stores = 1024;
constexpr std::size_t max_waiting_keys = 2 * max_blocks_a_call;
constexpr std::size_t namespaces_in_stats = 100;

holder_id holder_of(channel_id client) {
  return static_cast<holder_id>(client);
}

std::uint32_t count_of(std::size_t size) {
  return static_cast<std::uint32_t>(size);
}

} // namespace

/// What one pass over a store's keys came to.
struct leader_state::allocation {
  lease lent;
  reply content;
  std::vector<block_id> inserted;
  /// Of the request's blocks that exist, which its own store cannot evict.
  std::uint64_t present_bytes = 0;
};

leader_state::leader_state(leader_config config, std::unique_ptr<eviction_policy> policy)
    : config_(std::move(config)), index_(config_.capacity, std::move(policy)),
      liveness_(config_.lease_timeout) {}

status leader_state::on_frame(channel_id client, const frame& received, time_point now) {
  if (!clients_.contains(client))
    return {};
  liveness_.heard_from(holder_of(client));
  auto wanted = decode_request(received.payload);
  if (!wanted && received.kind == frame_kind::request) {
    refuse(client, received.call, wanted.error());
    return {};
  }
  TOWPATH_CHECK(wanted);
  if (received.kind !=
      (wanted->verb >= wire_verb::release ? frame_kind::notice : frame_kind::request))
    return fail(errc::protocol, "a KV frame is of the wrong kind for its verb");
  auto handled = dispatch(client, received.call, std::move(*wanted), now);
  serve_queue(now);
  return handled;
}

status leader_state::dispatch(channel_id client, std::uint64_t call, request wanted,
                              time_point now) {
  auto& holder = clients_.at(client);
  const auto waiting_as = [client](lease_id id) {
    return [client, id](const pending_store& store) {
      return store.client == client && lease_id{store.call} == id;
    };
  };
  switch (wanted.verb) {
  case wire_verb::lookup:
  case wire_verb::probe:
  case wire_verb::remove:
    outgoing_.push_back({client, call, probe(wanted)});
    break;
  case wire_verb::pin:
  case wire_verb::allocate:
    if (holder.leases.contains(lease_id{call}) ||
        std::ranges::any_of(queue_, waiting_as(lease_id{call})))
      return fail(errc::protocol, "the client used the id of a lease twice");
    if (const auto admitted = admit_lease(holder, wanted); !admitted) {
      refuse(client, call, admitted.error());
    } else if (wanted.verb == wire_verb::pin) {
      pin(client, call, wanted, now);
    } else {
      const auto deadline = now + std::chrono::milliseconds{wanted.timeout_ms};
      allocate({client, call, std::move(wanted), deadline}, now);
    }
    break;
  case wire_verb::commit:
    return commit(client, call, wanted);
  case wire_verb::release:
    queue_may_move_ = queue_.remove_if(waiting_as(wanted.lease)) != 0;
    end_lease(client, wanted.lease);
    break;
  case wire_verb::report_damage:
    report_damage(holder, wanted);
    break;
  case wire_verb::heartbeat:
    break;
  }
  return {};
}

void leader_state::on_closed(channel_id client, time_point now) {
  const auto gone = clients_.find(client);
  if (gone == clients_.end())
    return;
  queue_.remove_if([client](const pending_store& store) { return store.client == client; });
  while (!gone->second.leases.empty())
    end_lease(client, gone->second.leases.begin()->first);
  clients_.erase(gone);
  queue_may_move_ = true;
  serve_queue(now);
}

void leader_state::advance(time_point now) {
  queue_.remove_if([&](const pending_store& store) {
    if (store.deadline > now)
      return false;
    refuse(store.client, store.call,
           fail(errc::timeout, "no room for the store in time: leases hold {} of the {} tier's {}",
                format_size(index_.held_bytes()), config_.tier_name,
                format_size(index_.capacity())));
    return queue_may_move_ = true;
  });
  for (const auto hung : liveness_.advance(now))
    on_hung(static_cast<channel_id>(hung));
  serve_queue(now);
}

time_point leader_state::next_wakeup() const {
  auto next = liveness_.next_check();
  for (const auto& store : queue_)
    next = std::min(next, store.deadline);
  return next;
}

reply leader_state::probe(const request& wanted) {
  reply content;
  for (const auto block : index_.find_all(wanted.keys)) {
    const auto state = index_.state(block);
    if (wanted.verb == wire_verb::probe) {
      content.states.push_back(state);
    } else if (wanted.verb == wire_verb::remove) {
      content.blocks += state == block_state::absent ? 0 : 1;
      index_.remove(block);
      queue_may_move_ = true;
    } else if (state == block_state::whole) {
      ++content.blocks;
    } else {
      break;
    }
  }
  return content;
}

status leader_state::admit_lease(const client_state& holder, const request& wanted) const {
  if (holder.leases.size() >= max_leases_a_client ||
      holder.leased_blocks + wanted.keys.size() > max_leased_blocks_a_client)
    return fail(errc::overloaded, "this client holds {} leases on {} blocks; release some first",
                holder.leases.size(), holder.leased_blocks);
  if (wanted.verb == wire_verb::allocate && footprint(wanted.space.block_bytes) > index_.capacity())
    return fail(errc::out_of_memory,
                "a block of {} does not fit the node's {} tier of {}; raise --memory or lower "
                "block_tokens",
                format_size(wanted.space.block_bytes), config_.tier_name,
                format_size(index_.capacity()));
  return {};
}

void leader_state::pin(channel_id client, std::uint64_t call, const request& wanted,
                       time_point now) {
  auto blocks = index_.find_all(wanted.keys);
  blocks.erase(std::ranges::find_if(blocks,
                                    [&](block_id block) {
                                      return index_.state(block) != block_state::whole ||
                                             !index_.fits(block, wanted.space);
                                    }),
               blocks.end());
  reply content;
  content.checksums.reserve(blocks.size() * wanted.part.size());
  for (const auto block : blocks) {
    index_.hold(block);
    const auto checksums = index_.checksums(block);
    for (const auto cell : wanted.part)
      content.checksums.push_back(checksums[cell]);
  }
  index_.use(blocks);
  counters_.requested_blocks += wanted.keys.size();
  counters_.hit_blocks += blocks.size();
  grant(client, call, {std::move(blocks)}, std::move(content), {}, now);
}

void leader_state::allocate(pending_store store, time_point now) {
  const auto outcome = try_allocate(store, !queue_waits_for_room_, now);
  if (outcome == attempt::answered)
    return;
  auto waiting_keys = store.wanted.keys.size();
  for (const auto& each : queue_)
    waiting_keys += each.wanted.keys.size();
  if (queue_.size() == max_waiting_stores || waiting_keys > max_waiting_keys)
    return refuse(store.client, store.call,
                  fail(errc::overloaded, "{} stores already wait for room", queue_.size()));
  queue_waits_for_room_ = queue_waits_for_room_ || outcome == attempt::waits_for_room;
  queue_.push_back(std::move(store));
}

leader_state::attempt leader_state::try_allocate(const pending_store& store, bool may_take_room,
                                                 time_point now) {
  const auto block_bytes = store.wanted.space.block_bytes;
  auto made = claim_blocks(store.wanted, clients_.at(store.client).write_bytes, may_take_room);
  if (made.lent.blocks.empty() && made.content.refused != 0) {
    if (made.content.limited != 0)
      return attempt::waits_for_own_limit;
    // Waiting helps only if someone's lease is in the way.
    if ((index_.held_bytes() != 0 || !may_take_room) &&
        made.present_bytes + footprint(block_bytes) <= index_.capacity())
      return attempt::waits_for_room;
  }
  grant(store.client, store.call, std::move(made.lent), std::move(made.content),
        {.reserve = std::move(made.inserted), .block_bytes = block_bytes}, now);
  return attempt::answered;
}

leader_state::allocation leader_state::claim_blocks(const request& wanted,
                                                    std::uint64_t write_bytes, bool may_take_room) {
  const auto bytes = footprint(wanted.space.block_bytes);
  const auto found = index_.find_all(wanted.keys);
  const auto first_parent = wanted.parent.empty() ? no_block : index_.find(wanted.parent[0]);
  // Held for the pass, so that making room for one block cannot evict another of the request.
  std::vector<block_id> held{first_parent};
  held.insert(held.end(), found.begin(), found.end());
  std::erase(held, no_block);
  for (const auto block : held)
    index_.hold(block);

  allocation made{.lent = {.part = wanted.part}, .present_bytes = held.size() * bytes};
  const auto space = index_.namespaces().enter(wanted.space);
  const auto written_at = config_.wall_clock();
  std::vector<block_id> used;
  auto parent = first_parent;
  for (std::size_t at = 0; at < found.size(); ++at) {
    // A key can be in a request twice, and have been inserted since the batch was looked up.
    auto block = found[at] != no_block ? found[at] : index_.find(wanted.keys[at]);
    const auto writing = write_bytes + made.lent.write_bytes;
    const bool over_limit = writing != 0 && writing + bytes > config_.client_write_limit;
    if (block == no_block && !over_limit && may_take_room) {
      may_take_room = index_.make_room(wanted.space.block_bytes);
      if (may_take_room) {
        block = index_.insert(wanted.keys[at], space, written_at);
        held.push_back(block);
        made.inserted.push_back(block);
      }
    }
    if (block != no_block) {
      index_.adopt(block, parent);
      used.push_back(block);
    }
    if (wanted.chained != 0)
      parent = block;
    if (block == no_block || (over_limit && index_.state(block) != block_state::whole)) {
      ++made.content.refused;
      made.content.limited = over_limit ? 1 : 0;
    } else if (index_.fits(block, wanted.space) && index_.claim(block, wanted.part)) {
      index_.hold(block);
      made.lent.blocks.push_back(block);
      made.lent.write_bytes += bytes;
      made.content.leased.push_back(count_of(at));
    }
  }
  index_.use(used);
  for (const auto block : held)
    index_.drop(block);
  index_.namespaces().leave(space);
  return made;
}

status leader_state::commit(channel_id client, std::uint64_t call, const request& wanted) {
  const auto& leases = clients_.at(client).leases;
  const auto found = leases.find(wanted.lease);
  if (found == leases.end() || found->second.quarantined) {
    refuse(
        client, call,
        fail(errc::stale_handle,
             "the store's lease has ended: it was released, or the client was silent for over {}",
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
    if (index_.commit(lent.blocks[at], lent.part,
                      std::span{wanted.checksums}.subspan(at * width, width), written_at))
      ++content.blocks;
  counters_.stored_blocks += content.blocks;
  outgoing_.push_back({client, call, std::move(content)});
  end_lease(client, wanted.lease, true);
  return {};
}

void leader_state::report_damage(const client_state& holder, const request& report) {
  const auto found = holder.leases.find(report.lease);
  if (found == holder.leases.end() || report.damaged >= found->second.blocks.size())
    return;
  const auto block = found->second.blocks[report.damaged];
  if (index_.state(block) != block_state::whole)
    return;
  log(log_level::warning, "a block in the {} tier failed its checksum and was dropped",
      config_.tier_name);
  ++counters_.checksum_failures;
  index_.remove(block);
}

void leader_state::grant(channel_id client, std::uint64_t call, lease lent, reply content,
                         tier_order order, time_point now) {
  content.blocks = count_of(lent.blocks.size());
  if (lent.blocks.empty())
    return outgoing_.push_back({client, call, std::move(content)});
  content.heartbeat_ms = count_of(
      std::max<std::int64_t>(liveness_.heartbeat_interval() / std::chrono::milliseconds{1}, 1));
  order.release = index_.take_released();
  order.locate = lent.blocks;
  auto& holder = clients_.at(client);
  holder.write_bytes += lent.write_bytes;
  holder.leased_blocks += lent.blocks.size();
  holder.leases.emplace(lease_id{call}, std::move(lent));
  liveness_.watch(holder_of(client), now);
  outgoing_.push_back({client, call, std::move(content), std::move(order)});
}

void leader_state::end_lease(channel_id client, lease_id id, bool committed) {
  auto& holder = clients_.at(client);
  const auto ended = holder.leases.extract(id);
  if (ended.empty())
    return;
  const auto& lent = ended.mapped();
  for (const auto block : lent.blocks) {
    if (!committed && !lent.part.empty())
      index_.abandon(block, lent.part);
    index_.drop(block);
  }
  holder.write_bytes -= lent.write_bytes;
  holder.leased_blocks -= lent.blocks.size();
  if (holder.leases.empty())
    liveness_.forget(holder_of(client));
  queue_may_move_ = true;
}

void leader_state::on_hung(channel_id client) {
  auto& holder = clients_.at(client);
  std::vector<lease_id> pins;
  for (auto& [id, lent] : holder.leases) {
    counters_.expired_leases += lent.quarantined ? 0 : 1;
    if (lent.part.empty()) {
      pins.push_back(id);
      continue;
    }
    // It may still write to the bytes. The keys are freed, so that others can store them.
    lent.quarantined = true;
    for (const auto block : lent.blocks)
      index_.remove(block);
  }
  for (const auto id : pins)
    end_lease(client, id);
  queue_may_move_ = true;
  log(log_level::warning, "client {} hangs: {} pins came back, and {} are quarantined",
      static_cast<std::uint64_t>(client), pins.size(), format_size(holder.write_bytes));
}

void leader_state::serve_queue(time_point now) {
  if (!std::exchange(queue_may_move_, false))
    return;
  queue_waits_for_room_ = false;
  for (auto store = queue_.begin(); store != queue_.end() && !queue_waits_for_room_;) {
    const auto outcome = try_allocate(*store, true, now);
    queue_waits_for_room_ = outcome == attempt::waits_for_room;
    store = outcome == attempt::answered ? queue_.erase(store) : std::next(store);
  }
}

void leader_state::refuse(channel_id client, std::uint64_t call, error reason) {
  outgoing_.push_back({client, call, {.failure = std::move(reason)}});
}

cache_stats leader_state::stats() const {
  cache_stats totals{
      .policy = std::string{index_.policy_name()},
      .clients = clients_.size(),
      .waiting_stores = queue_.size(),
      .tiers = {{config_.tier_name, index_.capacity(), index_.used_bytes(), index_.whole_blocks()}},
      .namespaces = index_.namespaces().largest(namespaces_in_stats),
      .counters = counters_};
  totals.counters.evicted_blocks = index_.evictions();
  for (const auto& [client, holder] : clients_) {
    totals.leases += holder.leases.size();
    if (const auto quarantined = held_by(client).quarantined_bytes; quarantined != 0)
      totals.quarantined.push_back({static_cast<std::uint64_t>(client), quarantined});
  }
  return totals;
}

leader_state::holdings leader_state::held_by(channel_id client) const {
  holdings held;
  if (const auto holder = clients_.find(client); holder != clients_.end()) {
    for (const auto& [id, lent] : holder->second.leases) {
      ++(lent.part.empty() ? held.pins : held.allocations);
      held.quarantined_bytes += lent.quarantined ? lent.write_bytes : 0;
    }
  }
  return held;
}

status leader_state::audit() const {
  std::map<block_id, std::uint32_t> holds;
  for (const auto& [client, holder] : clients_) {
    std::size_t written_blocks = 0;
    for (const auto& [id, lent] : holder.leases) {
      for (const auto block : lent.blocks)
        ++holds[block];
      written_blocks += lent.part.empty() ? 0 : lent.blocks.size();
    }
    if (holder.write_bytes > config_.client_write_limit && written_blocks > 1)
      return fail(errc::internal, "a client holds {} bytes for writing, over its limit",
                  holder.write_bytes);
  }
  if (queue_.size() > max_waiting_stores)
    return fail(errc::internal, "the queue of stores is over its limit");
  return index_.audit(holds);
}

} // namespace towpath::kv
