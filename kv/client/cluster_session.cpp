#include <towpath/kv/client/cluster_session.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/memory_reserve.hpp>
#include <towpath/core/request_id.hpp>
#include <towpath/core/text.hpp>
#include <towpath/kv/client/call_gpus.hpp>
#include <towpath/kv/directory/holder_map.hpp>

#include <algorithm>
#include <mutex>

namespace towpath::kv {
namespace {

constexpr int max_starts = 3;

// A prompt in more pieces than this is loaded in rounds.
constexpr std::size_t max_parts = 64;

// As many as a cluster has members.
constexpr std::size_t max_unflushed_nodes = 1024;

/// What a call needs to know of the other nodes. Nothing if it concerns its own node alone.
std::optional<locate_purpose> purpose_of(const kv_call& call, bool is_first_rank) {
  if (call.keys.size() == 0 || !call.from_tier.empty() ||
      (!call.to_tier.empty() && call.to_tier != "memory"))
    return std::nullopt;
  switch (call.verb) {
  case kv_verb::lookup:
    return locate_purpose::lookup;
  case kv_verb::remove:
    return locate_purpose::survey;
  case kv_verb::pin:
  case kv_verb::load:
    return is_first_rank ? locate_purpose::load : locate_purpose::other;
  case kv_verb::contains:
  case kv_verb::allocate:
  case kv_verb::store:
    return locate_purpose::other;
  default:
    return std::nullopt;
  }
}

/// Whether another node's failure is the caller's doing, and so no miss.
bool is_callers_fault(const error& reason) {
  return reason.code == errc::invalid_argument || reason.code == errc::no_capable_backend;
}

/// Reports a layer once each of `parts` has.
std::function<void(std::size_t)> after_all(std::size_t parts,
                                           std::function<void(std::size_t)> on_layer) {
  struct tally {
    std::mutex mutex;
    std::map<std::size_t, std::size_t> counts;
  };
  if (!on_layer || parts == 1)
    return on_layer;
  return [parts, on_layer = std::move(on_layer), done = std::make_shared<tally>()](auto layer) {
    if (const std::lock_guard lock{done->mutex}; ++done->counts[layer] == parts)
      on_layer(layer);
  };
}

} // namespace

cluster_session::cluster_session(const block_geometry& geometry, link_settings settings,
                                 std::string request_prefix)
    : links_(geometry, std::move(settings)),
      is_first_rank_(geometry.rank().rank == 0 && geometry.stage() == 0),
      request_prefix_(std::move(request_prefix)) {}

operation_id cluster_session::submit(kv_call call, time_point now) {
  const operation_id id{++last_number_};
  const auto deadline = deadline_after(now, call.timeout);
  auto& work = operations_[id] = {std::move(call), scoped_request_id::current(), deadline};
  if (work.request_id.empty())
    work.request_id = request_prefix_ + std::to_string(last_number_);
  if (const auto room = check_memory_reserve(); !room)
    end(id, room.error());
  else if (const auto marked = mark_streams(work.call); !marked)
    end(id, marked.error());
  else if (work.call.verb == kv_verb::flush)
    flushes_.insert(id);
  else if (work.call.lease != lease_id{})
    start_leased(id, work, now);
  else
    start(id, work, now);
  return id;
}

void cluster_session::start(operation_id id, operation& work, time_point now) {
  const auto verb = work.call.verb;
  ++work.starts;
  work.in_runs = false;
  work.promise = {};
  work.home = verb == kv_verb::copy ? link_table::no_node : links_.home(now);
  const auto purpose =
      links_.may_have_members(work.home) ? purpose_of(work.call, is_first_rank_) : std::nullopt;
  work.phase = purpose ? stage::locating : stage::running;
  add_part(id, work, {work.home}, {.locate = purpose}, now);
  if (verb == kv_verb::flush)
    flush_other_nodes(id, work, now);
}

void cluster_session::start_leased(operation_id id, operation& work, time_point now) {
  const auto found = leases_.find(work.call.lease);
  const auto has_session = [this](const part& each) { return links_.session(each.link); };
  if (found == leases_.end())
    return end(id, unknown_lease());
  // A pin whose holders all failed has no blocks.
  if (found->second.empty())
    return end(id, kv_outcome{});
  auto parts = found->second;
  parts.erase(std::ranges::find_if_not(parts, has_session), parts.end());
  if (parts.empty())
    return end(id, fail(errc::peer_lost, "lost {}, which gave the lease", found->second[0].node));
  work.phase = stage::running;
  work.starts = max_starts;
  work.home = parts[0].run.holder == 0 ? parts[0].link : link_table::no_node;
  work.in_runs = work.call.verb == kv_verb::load;
  for (const auto& each : parts)
    add_part(id, work, each, {}, now);
  // A store uses its lease up.
  if (!links_.session(parts[0].link)->holds(parts[0].lease))
    leases_.erase(found);
}

void cluster_session::add_part(operation_id id, operation& work, part next, call_share share,
                               time_point now) {
  auto call = work.call;
  call.lease = next.lease;
  // Another node's silence must leave the time to answer with a miss.
  const auto left = work.deadline - now;
  call.timeout = next.run.holder != 0 ? left - left / 4 : std::min(call.timeout, left);
  share.request_id = work.request_id;
  next.outcome.reset();
  next.number = links_.session(next.link)->submit(std::move(call), now, std::move(share));
  owners_[{next.link, next.number}] = id;
  work.parts.push_back(std::move(next));
}

link_id cluster_session::link_to(const operation& work, std::uint32_t holder) {
  return holder == 0 ? work.home
                     : links_.holder(work.located.holders[holder], work.located.addresses[holder]);
}

void cluster_session::on_located(operation_id id, operation& work, time_point now) {
  const auto verb = work.call.verb;
  auto& located = work.located;
  work.phase = stage::running;
  if (verb == kv_verb::remove) {
    for (std::uint32_t holder = 0; holder < std::max<std::size_t>(located.holders.size(), 1);
         ++holder)
      add_part(id, work, {link_to(work, holder), {holder}}, {}, now);
    return;
  }
  auto leading = cover(located.runs, 0);
  const auto purpose = purpose_of(work.call, is_first_rank_);
  if (!leading.empty() && (purpose == locate_purpose::lookup || purpose == locate_purpose::load))
    work.promise = {leading.back().end, miss_reason::holder_lost};
  if (std::erase_if(located.runs, [&](const holder_run& run) {
        return !links_.is_usable(located.holders[run.holder], now);
      }) != 0)
    leading = cover(located.runs, 0);
  const std::size_t cached = leading.empty() ? 0 : leading.back().end;
  if (verb == kv_verb::contains) {
    auto flags = held_flags(located.runs, work.call.keys.size());
    const std::size_t count = std::count(flags.begin(), flags.end(), true);
    end(id, kv_outcome{.blocks = count, .flags = std::move(flags)});
  } else if (verb == kv_verb::allocate || verb == kv_verb::store) {
    // These are not stored again, so a flush has to cover them where they are.
    for (const auto& run : leading)
      if (run.holder != 0)
        note_stored(located.holders[run.holder], located.addresses[run.holder],
                    run.end - run.first);
    add_part(id, work, {work.home}, {.cached = cached}, now);
  } else if (verb == kv_verb::lookup) {
    kv_outcome outcome{.blocks = cached};
    for (const auto& run : leading)
      for (auto at = run.first; at < run.end; ++at)
        outcome.sources.push_back(run.holder == 0 ? source_in(located.states, at)
                                                  : kv_source::other_node);
    end(id, std::move(outcome));
  } else if (!start_runs(id, work, now)) {
    // With no blocks, but the call is checked as any other.
    add_part(id, work, {work.home}, {.keys = {{0, 0}}}, now);
  }
}

bool cluster_session::start_runs(operation_id id, operation& work, time_point now) {
  auto runs = cover(work.located.runs, work.blocks);
  // Layers are reported only by a round that is sure to be the last.
  auto on_layer = runs.size() <= max_parts && !work.in_runs ? work.call.on_layer : nullptr;
  runs.resize(std::min(runs.size(), max_parts));
  work.in_runs = true;
  work.call.on_layer = after_all(runs.size(), std::move(on_layer));
  for (const auto& run : runs)
    add_part(id, work, {link_to(work, run.holder), run}, {.keys = {{run.first, run.end}}}, now);
  return !runs.empty();
}

void cluster_session::on_part_ended(link_id link, client_session::ending ended, time_point now) {
  const auto owner = owners_.extract({link, ended.operation});
  if (owner.empty())
    return;
  auto& work = operations_.at(owner.mapped());
  auto& done = *std::ranges::find_if(work.parts, [&](const part& each) {
    return each.link == link && each.number == ended.operation;
  });
  if (!ended.outcome && ended.outcome.error().code == errc::peer_lost) {
    if (const auto name = links_.name_of(link);
        ended.outcome.error().message.find(name) == std::string::npos)
      ended.outcome = about(name, ended.outcome.error());
    if (done.run.holder == 0) {
      work.starts = links_.was_open(link) ? work.starts : max_starts;
      links_.retire(link);
    }
  }
  if (ended.outcome && work.call.verb == kv_verb::store && work.phase == stage::running) {
    const auto [address, node] = links_.peer_of(link);
    note_stored(node, address, ended.outcome->blocks + ended.outcome->skipped);
  }
  done.lease = ended.outcome ? ended.outcome->lease : lease_id{};
  if (done.lease != lease_id{})
    done.node = links_.name_of(link);
  done.outcome = std::move(ended.outcome);
  done.shortfall = ended.shortfall;
  if (work.phase == stage::locating)
    work.located = std::move(ended.located);
  if (std::ranges::all_of(work.parts, [](const part& each) { return each.outcome.has_value(); }))
    end_round(owner.mapped(), work, now);
}

void cluster_session::end_round(operation_id id, operation& work, time_point now) {
  if (work.call.verb == kv_verb::flush)
    return end_flush(id, work);
  for (const auto& each : work.parts)
    if (!*each.outcome && (!work.in_runs || each.run.holder == 0 || work.cancelled ||
                           is_callers_fault(each.outcome->error())))
      return on_failed(id, work, error{each.outcome->error()}, now);
  if (work.in_runs)
    return end_runs(id, work, now);
  const auto parts = std::exchange(work.parts, {});
  if (work.phase == stage::locating && work.cancelled)
    return end(id, fail(errc::cancelled, "the call was cancelled"));
  if (work.phase == stage::locating)
    return on_located(id, work, now);
  auto outcome = **parts[0].outcome;
  if (work.call.verb == kv_verb::remove) {
    const auto flags = held_flags(work.located.runs, work.call.keys.size());
    outcome.blocks =
        std::max<std::size_t>(outcome.blocks, std::count(flags.begin(), flags.end(), true));
  }
  if (outcome.lease != lease_id{})
    leases_[outcome.lease = lease_id{++last_number_}] = parts;
  end(id, std::move(outcome));
}

/// Counts the leading run, and tries other holders from where one fell short.
void cluster_session::end_runs(operation_id id, operation& work, time_point now) {
  bool has_gap = false;
  for (const auto& each : std::exchange(work.parts, {})) {
    if (has_gap) {
      give_back({&each, 1});
      continue;
    }
    work.blocks += static_cast<std::uint32_t>(*each.outcome ? (*each.outcome)->blocks : 0);
    if (each.lease != lease_id{}) {
      work.leases.push_back(each);
      work.leases.back().run.end = work.blocks;
    }
    has_gap = work.blocks < each.run.end;
    if (!has_gap)
      continue;
    work.promise.broken_by = each.shortfall;
    if (!*each.outcome)
      work.promise.blame(each.outcome->error());
    std::erase_if(work.located.runs, [&](const holder_run& run) {
      return run.holder == each.run.holder && run.first <= work.blocks;
    });
  }
  const bool home_is_there = links_.session(work.home) != nullptr;
  if (!work.cancelled && home_is_there && now < work.deadline && start_runs(id, work, now))
    return;
  kv_outcome outcome{.blocks = work.blocks};
  if (work.call.verb == kv_verb::pin)
    leases_[outcome.lease = lease_id{++last_number_}] = std::exchange(work.leases, {});
  end(id, std::move(outcome));
}

void cluster_session::on_failed(operation_id id, operation& work, const error& reason,
                                time_point now) {
  give_back(std::exchange(work.parts, {}));
  give_back(std::exchange(work.leases, {}));
  work.blocks = 0;
  // A group concerns one run of one node, so it cannot start again on another.
  if (work.call.verb == kv_verb::join || reason.code != errc::peer_lost || work.cancelled ||
      work.starts == max_starts || now >= work.deadline)
    return end(id, reason);
  start(id, work, now);
}

void cluster_session::give_back(std::span<const part> leases) {
  for (const auto& each : leases)
    if (auto* session = links_.session(each.link); session != nullptr && each.lease != lease_id{})
      static_cast<void>(session->release(each.lease));
}

status cluster_session::release(lease_id id) {
  const auto found = leases_.extract(id);
  if (found.empty())
    return unknown_lease();
  give_back(found.mapped());
  return {};
}

void cluster_session::cancel(operation_id id) {
  const auto found = operations_.find(id);
  if (found == operations_.end())
    return;
  found->second.cancelled = true;
  if (found->second.phase == stage::waiting)
    return end(id, fail(errc::cancelled, "flush was cancelled"));
  for (const auto& each : found->second.parts)
    if (!each.outcome)
      links_.session(each.link)->cancel(each.number);
}

void cluster_session::end(operation_id id, result<kv_outcome> outcome) {
  auto& work = operations_.at(id);
  if (auto* home = work.promise.blocks != 0 ? links_.session(work.home) : nullptr;
      home != nullptr && !work.cancelled && (outcome || work.promise.blame(outcome.error())))
    home->report_shortfall(work.call.keys, outcome ? outcome->blocks : 0, work.promise);
  operations_.erase(id);
  flushes_.erase(id);
  endings_.push_back({id, std::move(outcome)});
}

void cluster_session::start_flushes(time_point now) {
  if (flushes_.empty())
    return;
  const auto store = std::ranges::find_if(operations_, [](const auto& each) {
    return each.second.call.verb == kv_verb::store && each.second.phase == stage::locating;
  });
  for (const auto id : std::set{flushes_})
    if (store == operations_.end() || id < store->first || now >= operations_.at(id).deadline) {
      flushes_.erase(id);
      start(id, operations_.at(id), now);
    }
}

void cluster_session::note_stored(incarnation node, const std::string& address,
                                  std::size_t blocks) {
  // A node of the first release does not say which run it is.
  if (node == incarnation{} || blocks == 0 ||
      (unflushed_.size() == max_unflushed_nodes && !unflushed_.contains(node)))
    return;
  auto& entry = unflushed_[node];
  entry.address = address;
  entry.blocks += blocks;
}

/// Earlier stores may have gone to a node that the client has since left, or relied on a member.
void cluster_session::flush_other_nodes(operation_id id, operation& work, time_point now) {
  for (const auto& [node, entry] : unflushed_) {
    work.flushed.emplace_back(node, entry);
    if (node != links_.peer_of(work.home).second)
      add_part(
          id, work,
          {links_.holder(node, entry.address), {static_cast<std::uint32_t>(work.flushed.size())}},
          {}, now);
  }
}

void cluster_session::end_flush(operation_id id, operation& work) {
  const auto settle = [this](incarnation node, std::uint64_t blocks) {
    if (const auto found = unflushed_.find(node); found != unflushed_.end())
      if ((found->second.blocks -= std::min(found->second.blocks, blocks)) == 0)
        unflushed_.erase(found);
  };
  const auto failed =
      std::ranges::find_if(work.parts, [](const part& each) { return !*each.outcome; });
  if (failed == work.parts.end()) {
    for (const auto& [node, entry] : work.flushed)
      settle(node, entry.blocks);
    return end(id, kv_outcome{});
  }
  auto reason = failed->outcome->error();
  if (failed->run.holder == 0 || work.cancelled)
    return end(id, std::move(reason));
  std::vector<std::string> problems;
  for (const auto& each : work.parts) {
    if (*each.outcome)
      continue;
    const auto& [node, entry] = work.flushed[each.run.holder - 1];
    problems.push_back(fmt::format("{} blocks of earlier stores may not be durable on {}: {}",
                                   entry.blocks, entry.address, each.outcome->error().message));
    // A node that is gone is reported once, so that later flushes can succeed.
    if (each.outcome->error().code == errc::peer_lost)
      settle(node, entry.blocks);
  }
  end(id, error{reason.code, join(problems, "; ")});
}

time_point cluster_session::next_wakeup() const {
  auto next = links_.next_wakeup();
  for (const auto id : flushes_)
    next = std::min(next, operations_.at(id).deadline);
  return next;
}

cluster_session::effects cluster_session::take_effects(time_point now) {
  effects all;
  const auto append = [](auto& from, auto& to) { std::ranges::move(from, std::back_inserter(to)); };
  for (bool more = true; more;) {
    start_flushes(now);
    auto own = links_.take_effects(now);
    append(own.dials, all.dials);
    append(own.frames, all.frames);
    append(own.closes, all.closes);
    for (auto& [link, order] : own.transfers)
      all.transfers.push_back({owners_.at({link, order.operation}), link, std::move(order)});
    for (auto& [link, ended] : own.endings)
      on_part_ended(link, std::move(ended), now);
    more = !own.endings.empty();
  }
  all.endings = std::exchange(endings_, {});
  return all;
}

} // namespace towpath::kv
