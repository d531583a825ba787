#include <towpath/kv/client/client_session.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/kv/client/node_requests.hpp>
#include <towpath/kv/client/page_copy.hpp>
#include <towpath/kv/key_contents.hpp>
#include <towpath/kv/limits.hpp>
#include <towpath/kv/node_places.hpp>

#include <algorithm>

namespace towpath::kv {

error unknown_lease() {
  return fail(errc::stale_handle, "the lease is not held: it was released, or used up by a store");
}

client_session::client_session(block_geometry geometry)
    : geometry_(std::move(geometry)), shape_(shape_digest(geometry_.model())) {}

operation_id client_session::submit(kv_call call, time_point now, call_share share) {
  const operation_id id{++last_number_};
  auto& work = operations_.emplace(id, operation{std::move(call)}).first->second;
  work.deadline = deadline_after(now, work.timeout);
  work.timeout = work.deadline - now;
  work.offset = share.keys ? share.keys->first : 0;
  work.round = share.keys ? call_round::again : call_round::first;
  work.share = std::move(share);
  deadlines_.emplace(work.deadline, id);
  if (const auto started = start(id, work, now); !started)
    end(id, started.error());
  return id;
}

status client_session::start(operation_id id, operation& work, time_point now) {
  if (lost_)
    return *lost_;
  if (work.lease != lease_id{})
    TOWPATH_CHECK(take_lease(work));
  if (operations_.size() > max_operations_per_client)
    return fail(errc::overloaded, "{} operations are in flight, which is the limit",
                max_operations_per_client);
  if (work.keys.size() != 0 && work.keys.internals().shape != shape_)
    return fail(errc::invalid_argument,
                "the keys were made for a model with another dtype, block size or layers");
  const auto* geometry = geometry_.of_group(work.keys.internals().group);
  const bool needs_layers = work.first_request() == wire_verb::pin || work.writes() ||
                            work.verb == kv_verb::place || work.verb == kv_verb::copy;
  if (geometry == nullptr || (needs_layers && geometry->own_layers().empty()))
    return fail(errc::invalid_argument,
                "the keys are for group {}, of which this client has no layer",
                work.keys.internals().group);
  if (work.group.size() > max_name_bytes)
    return fail(errc::invalid_argument, "a group's name has at most {} bytes", max_name_bytes);
  if (work.verb == kv_verb::copy) {
    TOWPATH_TRY(copy, plan_page_copy(*geometry, work));
    work.outcome.blocks = copy->pages.size();
    effects_.transfers.push_back({id, work.transfer = copy, work.deadline});
    return {};
  }
  if (work.verb == kv_verb::flush) {
    flushes_.insert(id);
    start_flushes();
    return {};
  }
  if (work.verb == kv_verb::note_stop) {
    if (node_takes_reports_ && work.keys.size() != 0)
      send_notice(stop_notice{work.keys.internals().blocks, static_cast<std::uint32_t>(work.stop)});
    succeed(id);
    return {};
  }
  const auto direction = work.direction();
  TOWPATH_CHECK(check_call_size(work.keys.size(), geometry_of(work).part(direction).size()));
  if (work.moves_bytes()) {
    TOWPATH_CHECK(binder_.bind(work, *geometry));
    work.reads_files = work.reads_files && !files_have_failed_;
  }
  if (work.granted)
    use_lease(id, work, now);
  else if (work.share.locate)
    ask(id, work, wire_verb::locate, now);
  else if (work.writes() && geometry->part(direction).empty())
    // Another rank stores all of this one's heads.
    on_grant(id, work, {}, now);
  else
    ask(id, work, work.first_request(), now);
  return {};
}

const block_geometry& client_session::geometry_of(const operation& work) const {
  return *geometry_.of_group(work.keys.internals().group);
}

status client_session::take_lease(operation& work) {
  auto granted = leases_.find(work.lease);
  if (!granted)
    return unknown_lease();
  if (!work.moves_bytes() || granted->writable != work.writes())
    return fail(errc::invalid_argument, "load takes a lease from pin, and store one from allocate");
  work.granted = std::move(granted);
  work.keys = work.granted->keys;
  work.offset = work.granted->offset;
  work.owns_lease = work.writes();
  work.promise.blocks = work.writes() ? 0 : work.offset + work.granted->blocks;
  if (work.owns_lease)
    leases_.take_over(work.lease);
  return {};
}

void client_session::ask(operation_id id, operation& work, wire_verb verb, time_point now) {
  send_request(id, work, make_request(verb, work, geometry_of(work), now));
  // These may wait in the node, where a release withdraws them.
  work.owns_lease = verb == wire_verb::pin || verb == wire_verb::allocate ||
                    verb == wire_verb::place || verb == wire_verb::flush;
  work.lease = work.owns_lease ? lease_id{work.call} : lease_id{};
  work.granted = nullptr;
}

void client_session::start_flushes() {
  if (flushes_.empty() || lost_)
    return;
  const auto store = std::ranges::find_if(
      operations_, [](const auto& each) { return each.second.verb == kv_verb::store; });
  while (!flushes_.empty() && (store == operations_.end() || *flushes_.begin() < store->first)) {
    const auto id = flushes_.extract(flushes_.begin()).value();
    auto& work = operations_.at(id);
    ask(id, work, wire_verb::flush, work.deadline);
  }
}

void client_session::send_request(operation_id id, operation& work, const request& message) {
  work.call = ++last_number_;
  work.asked = verb_of(message);
  calls_.emplace(work.call, id);
  effects_.frames.push_back({frame_kind::request, work.call, encode(message)});
  ++round_trips_;
}

void client_session::send_notice(const request& message) {
  if (!lost_)
    effects_.frames.push_back({frame_kind::notice, 0, encode(message)});
}

void client_session::cancel(operation_id id) {
  if (const auto found = operations_.find(id); found != operations_.end())
    stop(id, fail(errc::cancelled, "{} was cancelled", found->second.name()));
}

status client_session::release(lease_id id) {
  const auto granted = leases_.find(id);
  if (!granted)
    return unknown_lease();
  if (granted->blocks != 0)
    send_notice(release_notice{id});
  leases_.erase(id);
  return {};
}

bool client_session::holds(lease_id id) const {
  return leases_.find(id) != nullptr;
}

struct client_session::reply_handler {
  client_session& self;
  operation_id id;
  operation& work;
  time_point now;

  void operator()(const lookup_reply& answer) {
    for (std::size_t at = 0; at < answer.blocks; ++at)
      work.outcome.sources.push_back(source_in(answer.states, at));
    succeed_with(answer.blocks);
  }

  void operator()(const probe_reply& answer) {
    const auto wanted =
        work.verb == kv_verb::contains ? block_state::whole : block_state::being_stored;
    for (const auto state : answer.states)
      work.outcome.flags.push_back(state == wanted);
    succeed_with(std::ranges::count(answer.states, wanted));
  }

  void operator()(const remove_reply& answer) { succeed_with(answer.blocks); }

  void operator()(pin_reply& answer) {
    work.another_round = answer.onward != 0;
    if (work.round == call_round::first)
      work.promise.blocks = answer.promised;
    self.on_grant(id, work,
                  {.blocks = answer.blocks,
                   .onward = answer.onward,
                   .heartbeat_ms = answer.heartbeat_ms,
                   .checksums = std::move(answer.checksums),
                   .locations = std::move(answer.locations),
                   .files = std::move(answer.files)},
                  now);
  }

  void operator()(allocate_reply& answer) {
    // Only while it gains ground: two stores could otherwise evict each other's rounds for ever.
    work.another_round =
        answer.onward != 0 || (answer.limited != 0 && answer.refused < work.left_by_last_round);
    work.left_by_last_round = answer.refused;
    if (work.round == call_round::first)
      work.purges = answer.purges;
    self.on_grant(id, work,
                  {.blocks = answer.blocks,
                   .refused = answer.refused,
                   .onward = answer.onward,
                   .heartbeat_ms = answer.heartbeat_ms,
                   .leased = std::move(answer.leased),
                   .locations = std::move(answer.locations)},
                  now);
  }

  void operator()(const commit_reply& answer) {
    self.leases_.erase(work.lease);
    work.owns_lease = false;
    work.outcome.blocks += answer.blocks;
    work.lost += answer.refused;
    self.end_round(id, work, now);
  }

  void operator()(const place_reply& answer) {
    work.outcome.blocks += work.writes() ? 0 : answer.blocks;
    if (answer.onward == 0)
      return succeed_with(work.outcome.blocks);
    work.offset += answer.onward;
    self.ask(id, work, wire_verb::place, now);
  }

  void operator()(flush_reply) { succeed_with(0); }
  void operator()(join_reply) { self.ask(id, work, wire_verb::acknowledge, now); }
  void operator()(acknowledge_reply) { succeed_with(self.geometry_.rank().world_size); }

  void operator()(locate_reply& answer) {
    for (const auto& run : answer.runs)
      if (work.verb == kv_verb::find_holders && run.first == 0)
        work.outcome.holders.push_back({answer.addresses[run.holder], run.end});
    std::ranges::stable_sort(work.outcome.holders, std::greater{}, &kv_holder::blocks);
    work.located = std::move(answer);
    succeed_with(0);
  }

  void operator()(watch_reply& answer) {
    work.outcome.places = std::make_shared<node_places>(node_places{std::move(answer), self.node_});
    succeed_with(0);
  }

  void operator()(places_reply& answer) {
    watch_reply places{.states = std::move(answer.states)};
    (*this)(places);
  }

  /// The node has answered, and keeps nothing for the operation.
  void succeed_with(std::size_t blocks) {
    work.outcome.blocks = blocks;
    work.owns_lease = false;
    self.succeed(id);
  }
};

void client_session::on_frame(const frame& received, time_point now) {
  const auto awaited = calls_.extract(received.call);
  if (awaited.empty())
    return;
  const auto id = awaited.mapped();
  auto& work = operations_.at(id);
  if (!node_takes_reports_ && (work.verb == kv_verb::watch || work.verb == kv_verb::find_places))
    return end(id, fail(errc::not_implemented,
                        "the node is of an earlier release, which cannot say what it holds"));
  auto answer = decode_reply(work.asked, received.payload);
  if (const auto fits = answer ? check_reply(*answer, work, geometry_of(work)) : answer.error();
      !fits)
    return end(id, fits.error());
  std::visit(reply_handler{*this, id, work, now}, *answer);
}

void client_session::on_members(const members_notice& notice) {
  node_ = notice.node;
  node_takes_reports_ = notice.takes_reports != 0;
}

void client_session::report_shortfall(const kv_keys& keys, std::size_t loaded,
                                      load_promise promise) {
  if (!node_takes_reports_ || loaded >= std::min(promise.blocks, keys.size()))
    return;
  send_notice(shortfall_notice{space_of(keys, *geometry_.of_group(keys.internals().group)),
                               {keys.blocks()[loaded]},
                               static_cast<std::uint32_t>(promise.blocks - loaded),
                               static_cast<std::uint32_t>(promise.broken_by)});
}

void client_session::on_refused(std::uint64_t call, const error& reason) {
  const auto awaited = calls_.find(call);
  if (awaited == calls_.end())
    return;
  const auto id = awaited->second;
  auto& work = operations_.at(id);
  // The node has heard of the lease only if it was granted.
  work.owns_lease = work.granted != nullptr;
  end(id, reason);
}

void client_session::on_grant(operation_id id, operation& work, granted_lease grant,
                              time_point now) {
  if (work.lease == lease_id{})
    work.lease = lease_id{++last_number_};
  grant.writable = work.writes();
  grant.keys = work.keys;
  grant.offset = work.offset;
  work.granted = std::make_shared<granted_lease>(std::move(grant));
  leases_.add(work.lease, work.granted, now);
  work.owns_lease = work.moves_bytes();
  if (work.owns_lease) {
    leases_.take_over(work.lease);
    return use_lease(id, work, now);
  }
  work.outcome = {
      .blocks = work.granted->blocks, .refused = work.granted->refused, .lease = work.lease};
  succeed(id);
}

void client_session::use_lease(operation_id id, operation& work, time_point now) {
  work.outcome.refused = work.granted->refused;
  if (work.granted->blocks == 0)
    return end_round(id, work, now);
  work.transfer = make_transfer(work);
  effects_.transfers.push_back({id, work.transfer, work.deadline});
}

/// Goes on to the next round, to the tier that a store is for, or to the end.
void client_session::end_round(operation_id id, operation& work, time_point now) {
  const auto onward = work.granted->onward;
  const bool places = work.writes() && !work.to_tier.empty() && work.to_tier != "memory" &&
                      !geometry_of(work).part(copy_direction::pack).empty();
  if (!work.another_round && !places)
    return succeed(id);
  give_back(work);
  if (!work.another_round) {
    work.offset = 0;
    return ask(id, work, wire_verb::place, now);
  }
  work.offset += onward;
  work.round = work.offset != 0 ? call_round::onward : call_round::again;
  ask(id, work, work.first_request(), now);
}

void client_session::give_back(operation& work) {
  if (!std::exchange(work.owns_lease, false))
    return;
  // Frames keep their order, so this also undoes a request whose reply is still on its way.
  if (!work.granted || work.granted->blocks != 0)
    send_notice(release_notice{work.lease});
  leases_.erase(work.lease);
}

void client_session::on_transferred(operation_id id, result<transfer_report> report,
                                    time_point now) {
  const auto found = operations_.find(id);
  if (found == operations_.end())
    return;
  auto& work = found->second;
  work.transfer = nullptr;
  if (work.stopping)
    return end(id, *work.stopping);
  if (work.granted && work.granted->is_in_files() && now < work.deadline)
    return end_direct_round(id, work, report, now);
  if (!report)
    return end(id, now >= work.deadline ? work.timed_out(true) : report.error());
  if (work.verb == kv_verb::copy)
    return succeed(id);
  if (work.writes())
    return send_request(id, work, commit_request{work.lease, std::move(report->checksums)});
  const auto wrong = damaged_blocks(work, *report);
  for (const auto block : wrong)
    send_notice(damage_notice{work.lease, block});
  const std::size_t right = wrong.empty() ? report->current : wrong.front();
  if (!wrong.empty())
    work.promise.broken_by = miss_reason::damaged;
  work.outcome.blocks += right;
  work.another_round = work.another_round && right == work.granted->onward;
  end_round(id, work, now);
}

/// No lease keeps a block in its file, so what was not read right is asked of the node, which knows
/// whether it is damaged or gone.
void client_session::end_direct_round(operation_id id, operation& work,
                                      const result<transfer_report>& report, time_point now) {
  const auto wrong = report ? damaged_blocks(work, *report) : std::vector<std::uint32_t>{0};
  const auto right = wrong.empty() ? work.granted->blocks : wrong.front();
  work.outcome.blocks += right;
  if (wrong.empty())
    return end_round(id, work, now);
  if (!report && !std::exchange(files_have_failed_, true))
    log(log_level::warning, "loads from disk will pass through the node: {}",
        report.error().message);
  give_back(work);
  work.reads_files = false;
  work.offset += right;
  work.round = work.offset != 0 ? call_round::onward : call_round::again;
  ask(id, work, wire_verb::pin, now);
}

void client_session::on_lost(const error& reason) {
  if (lost_)
    return;
  lost_ = reason;
  for (auto next = operations_.begin(); next != operations_.end();)
    stop(next++->first, reason);
}

void client_session::advance(time_point now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    const auto id = deadlines_.extract(deadlines_.begin()).value().second;
    const auto& work = operations_.at(id);
    stop(id, work.timed_out(work.transfer != nullptr));
  }
  if (leases_.take_heartbeat(now))
    send_notice(heartbeat_notice{});
}

time_point client_session::next_wakeup() const {
  return std::min(lost_ ? never : leases_.next_heartbeat(),
                  deadlines_.empty() ? never : deadlines_.begin()->first);
}

void client_session::stop(operation_id id, const error& reason) {
  auto& work = operations_.at(id);
  if (work.stopping)
    return;
  if (work.transfer && !work.transfer->gate.stop())
    work.stopping = reason;
  else
    end(id, reason);
}

void client_session::succeed(operation_id id) {
  auto& work = operations_.at(id);
  auto& outcome = work.outcome;
  if (work.writes()) {
    outcome.refused = std::min(outcome.refused + work.lost, work.keys.size());
    // A store of several rounds may have stored a block again that was evicted between them.
    outcome.blocks = std::min(outcome.blocks, work.keys.size() - outcome.refused);
    outcome.skipped = work.keys.size() - outcome.refused - outcome.blocks;
  }
  end(id, std::move(outcome));
}

void client_session::end(operation_id id, result<kv_outcome> outcome) {
  const auto ended = operations_.extract(id);
  auto& work = ended.mapped();
  calls_.erase(work.call);
  deadlines_.erase({work.deadline, id});
  give_back(work);
  // A lease may start after the first key. The count of onward rounds covers the earlier ones.
  if (work.promise.blocks != 0 && (outcome || work.promise.blame(outcome.error())))
    report_shortfall(work.keys,
                     (work.round == call_round::onward ? 0 : work.offset) +
                         (outcome ? outcome->blocks : 0),
                     work.promise);
  effects_.endings.push_back(
      {id, std::move(outcome), std::move(work.located), work.promise.broken_by});
  flushes_.erase(id);
  start_flushes();
}

} // namespace towpath::kv
