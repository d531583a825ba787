// Clients, their calls and their leases.

#include <towpath/kv/leader/leader_state.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/request_id.hpp>
#include <towpath/kv/limits.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

constexpr std::size_t max_leases_per_client = 16384;
constexpr std::size_t max_leased_blocks_per_client = 4 * max_blocks_per_call;
constexpr std::size_t max_waiting_calls = 1024;
constexpr std::size_t max_waiting_keys = 2 * max_blocks_per_call;
constexpr std::size_t namespaces_in_stats = 100;

holder_id holder_of(channel_id client) {
  return static_cast<holder_id>(client);
}

/// Early enough for the answer to be of use before the client's own deadline.
duration time_to_answer(const request& wanted) {
  const duration timeout = std::chrono::milliseconds{wanted.timeout_ms};
  if (wanted.verb == wire_verb::allocate)
    return timeout;
  return timeout - std::min<duration>(timeout / 4, wanted.verb == wire_verb::pin
                                                       ? timeout
                                                       : std::chrono::milliseconds{250});
}

} // namespace

use_kind kind_of_use(const request& wanted) {
  if (wanted.round != call_round::first || wanted.part.empty() || wanted.part[0] != 0 ||
      wanted.verb == wire_verb::place)
    return use_kind::repeat;
  return wanted.verb == wire_verb::pin ? use_kind::load : use_kind::store;
}

leader_state::leader_state(leader_config config, std::unique_ptr<eviction_policy> policy)
    : config_(std::move(config)), index_(config_.capacity, std::move(policy)),
      liveness_(config_.lease_timeout) {
  for (const auto& path : config_.paths)
    traffic_.insert(traffic_.end(), {{path, "load"}, {path, "store"}});
}

void leader_state::add_tier(slow_tier_config config, std::unique_ptr<eviction_policy> policy) {
  config.wall_clock = config_.wall_clock;
  hits_per_tier_.push_back(0);
  tiers_.emplace_back(std::move(config), std::move(policy), index_);
  sweep_at_ = config_.ttl != duration{} ? time_point{} : never;
}

status leader_state::on_frame(channel_id client, const frame& received, time_point now) {
  if (!clients_.contains(client))
    return {};
  now_ = now;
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
  const scoped_request_id named{wanted->request_id};
  if (!wanted->keys.empty())
    log(log_level::debug, "{} of {} blocks over {}", to_string(wanted->verb), wanted->keys.size(),
        config_.paths[path_and_channel_of(client).first]);
  auto handled = dispatch(client, received.call, std::move(*wanted), now);
  settle(now);
  return handled;
}

status leader_state::dispatch(channel_id client, std::uint64_t call, request wanted,
                              time_point now) {
  auto& holder = clients_.at(client);
  const auto verb = wanted.verb;
  if (verb < wire_verb::release && verb != wire_verb::commit) {
    if (is_in_use(client, lease_id{call}))
      return fail(errc::protocol, "the client used the id of a lease twice");
    if (const auto admitted = admit_call(holder, wanted); !admitted) {
      refuse(client, call, admitted.error());
      return {};
    }
    expire(wanted.keys);
  }
  const auto deadline = now + time_to_answer(wanted);
  switch (verb) {
  case wire_verb::lookup:
  case wire_verb::probe:
  case wire_verb::remove:
    answer(client, call, probe(wanted));
    break;
  case wire_verb::pin:
  case wire_verb::place:
    start_load({client, call, std::move(wanted), deadline}, now);
    break;
  case wire_verb::allocate:
    allocate({client, call, std::move(wanted), deadline}, now);
    break;
  case wire_verb::locate:
    locate(client, call, std::move(wanted), now);
    break;
  case wire_verb::commit:
    return commit(client, call, wanted);
  case wire_verb::flush:
    begin_flush(true, {.done =
                           [this, client, call](const status& outcome) {
                             answer(client, call, outcome ? reply{} : reply{outcome.error()});
                           },
                       .client = client,
                       .call = call});
    break;
  case wire_verb::join:
  case wire_verb::acknowledge:
    groups_.on_request(client, call, wanted, deadline);
    break;
  case wire_verb::release:
    cancel_waiting(client, wanted.lease);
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

bool leader_state::is_in_use(channel_id client, lease_id id) const {
  const auto same = [&](const auto& each) {
    return each.client == client && lease_id{each.call} == id;
  };
  return clients_.at(client).leases.contains(id) || std::ranges::any_of(stores_, same) ||
         std::ranges::any_of(loads_, same);
}

status leader_state::admit_call(const client_state& holder, const request& wanted) const {
  if (stopping_ || (draining_ && wanted.verb != wire_verb::flush))
    return fail(errc::peer_lost, "the node is stopping");
  TOWPATH_CHECK(check_tier(wanted.from_tier));
  TOWPATH_CHECK(check_tier(wanted.to_tier));
  if (wanted.verb == wire_verb::flush && flushes_.size() >= max_waiting_calls)
    return fail(errc::overloaded, "{} flushes are under way already", flushes_.size());
  if (wanted.verb != wire_verb::pin && wanted.verb != wire_verb::allocate)
    return {};
  if (holder.leases.size() >= max_leases_per_client ||
      holder.leased_blocks + wanted.keys.size() > max_leased_blocks_per_client)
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

status leader_state::admit_waiting(const request& wanted) const {
  const auto check = [&wanted](const auto& queue, std::string_view what) -> status {
    auto keys = wanted.keys.size();
    for (const auto& each : queue)
      keys += each.wanted.keys.size();
    if (queue.size() >= max_waiting_calls || keys > max_waiting_keys)
      return fail(errc::overloaded, "{} {}", queue.size(), what);
    return {};
  };
  return wanted.verb == wire_verb::allocate ? check(stores_, "stores already wait for room")
                                            : check(loads_, "calls already wait for a slow tier");
}

void leader_state::cancel_waiting(channel_id client, std::optional<lease_id> only) {
  const auto meant = [&](const auto& each) {
    return each.client == client && lease_id{each.call} == only.value_or(lease_id{each.call});
  };
  if (stores_.remove_if(meant) != 0)
    queue_may_move_ = true;
  loads_.remove_if([&](pending_load& load) {
    if (meant(load))
      shorten(load, 0);
    return meant(load);
  });
  for (auto& flush : flushes_)
    if (flush.call != 0 && meant(flush))
      flush.done = nullptr;
}

void leader_state::on_closed(channel_id client, time_point now) {
  const auto gone = clients_.find(client);
  if (gone == clients_.end())
    return;
  now_ = now;
  cancel_waiting(client, std::nullopt);
  groups_.leave(client);
  while (!gone->second.leases.empty())
    end_lease(client, gone->second.leases.begin()->first);
  clients_.erase(gone);
  settle(now);
}

void leader_state::on_report(std::size_t tier, std::uint64_t order, storage_report report,
                             time_point now) {
  if (config_.ttl != duration{} && !report.found.blocks.empty())
    sweep_at_ = now;
  tiers_.at(tier).on_report(order, std::move(report), now);
  queue_may_move_ = true;
  settle(now);
}

void leader_state::advance(time_point now) {
  now_ = now;
  stores_.remove_if([&](const pending_store& store) {
    if (store.deadline > now)
      return false;
    credit_waits_.add(now - store.arrived);
    refuse(store.client, store.call,
           fail(errc::timeout, "no room for the store in time: leases hold {} of the {} tier's {}",
                format_size(index_.held_bytes()), config_.tier_name,
                format_size(index_.capacity())));
    return true;
  });
  queue_may_move_ = true;
  for (const auto hung : liveness_.advance(now))
    on_hung(static_cast<channel_id>(hung));
  groups_.advance(now);
  settle(now);
}

void leader_state::settle(time_point now) {
  for (auto& each : groups_.take_answers())
    answer(each.client, each.call, each.outcome ? reply{} : reply{each.outcome.error()});
  sweep(now);
  for (auto& tier : tiers_) {
    const bool was_worth_it = tier.health().is_worth_waiting_for();
    tier.pass_time(now);
    queue_may_move_ = queue_may_move_ || was_worth_it != tier.health().is_worth_waiting_for();
  }
  loads_.remove_if([&](pending_load& load) { return advance_load(load, now); });
  serve_stores(now);
  const bool awaited =
      queue_waits_for_writes_ || std::ranges::any_of(loads_, [](const auto& load) {
        return load.stopped_by == room::unwritten && load.ready == load.blocks.size();
      });
  for (std::size_t at = 0; at < tiers_.size(); ++at) {
    tiers_[at].health().set_awaited(awaited, now);
    // All orders pass the memory tier, so that they keep their order.
    for (auto& next : tiers_[at].take_orders(now))
      outgoing_.push_back({.call = next.number,
                           .order = take_order(std::move(next.locate)),
                           .storage = std::move(next.order),
                           .tier = at});
  }
  end_flushes();
  announce_changes(now);
  directory_.advance(now);
}

time_point leader_state::next_wakeup() const {
  auto next = std::min(
      {liveness_.next_check(), groups_.next_wakeup(), directory_.next_wakeup(), sweep_at_});
  for (const auto& store : stores_)
    next = std::min({next, store.deadline, store.patient_until});
  for (const auto& load : loads_)
    next = std::min({next, load.deadline, load.room_deadline});
  for (const auto& tier : tiers_)
    next = std::min(next, tier.next_wakeup());
  return next;
}

tier_order leader_state::take_order(std::vector<block_id> locate) {
  return {.changes = index_.take_changes(), .locate = std::move(locate)};
}

void leader_state::grant(channel_id client, std::uint64_t call, lease lent, reply content,
                         time_point now) {
  content.blocks = static_cast<std::uint32_t>(lent.blocks.size());
  if (lent.blocks.empty())
    return answer(client, call, std::move(content));
  content.purges = purges_;
  content.heartbeat_ms = static_cast<std::uint32_t>(
      std::max<std::int64_t>(liveness_.heartbeat_interval() / std::chrono::milliseconds{1}, 1));
  outgoing_.push_back({client, call, std::move(content), take_order(lent.blocks)});
  auto& holder = clients_.at(client);
  holder.write_bytes += lent.write_bytes;
  holder.leased_blocks += lent.blocks.size();
  lent.granted = now;
  holder.leases.emplace(lease_id{call}, std::move(lent));
  liveness_.watch(holder_of(client), now);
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
  if (committed || lent.part.empty()) {
    auto& traffic = traffic_[2 * path_and_channel_of(client).first + (committed ? 1 : 0)];
    traffic.bytes += lent.moved_bytes;
    traffic.latency.add(now_ - lent.granted);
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

void leader_state::answer(channel_id client, std::uint64_t call, reply content) {
  content.purges = purges_;
  outgoing_.push_back({client, call, std::move(content)});
}

void leader_state::refuse(channel_id client, std::uint64_t call, error reason) {
  answer(client, call, {.failure = std::move(reason)});
}

cache_stats leader_state::stats() const {
  cache_stats totals{
      .policy = std::string{index_.policy_name()},
      .clients = clients_.size(),
      .waiting_stores = stores_.size(),
      .tiers = {{config_.tier_name, index_.capacity(), index_.used_bytes(), index_.whole_blocks()}},
      .groups = groups_.stats(),
      .counters = counters_,
      .traffic = traffic_,
      .credit_waits = credit_waits_,
      .directory_entries = directory_.entries(),
      .members = directory_.members()};
  totals.tiers[0].age_at_eviction = age_at_eviction_;
  const auto add_namespaces = [&totals](const std::string& tier, const prefix_index& index) {
    for (auto& each : index.namespaces().largest(namespaces_in_stats)) {
      each.tier = tier;
      totals.namespaces.push_back(std::move(each));
    }
  };
  add_namespaces(config_.tier_name, index_);
  for (const auto& tier : tiers_) {
    totals.tiers.push_back(tier.stats());
    totals.counters.checksum_failures += totals.tiers.back().counters->checksum_failures;
    add_namespaces(tier.name(), tier.index());
  }
  for (std::size_t at = 0; at < totals.tiers.size(); ++at)
    totals.tiers[at].hit_blocks = hits_per_tier_[at];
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
      held.last_granted = std::max(held.last_granted, lent.granted);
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
  for (const auto& load : loads_)
    for (const auto block : load.blocks)
      ++holds[block];
  for (const auto& tier : tiers_)
    TOWPATH_CHECK(tier.audit(holds));
  if (std::max(stores_.size(), loads_.size()) > max_waiting_calls)
    return fail(errc::internal, "a queue of calls is over its limit");
  return index_.audit(holds);
}

} // namespace towpath::kv
