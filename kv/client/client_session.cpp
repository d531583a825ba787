#include <towpath/kv/client/client_session.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/kv/client/call_gpus.hpp>
#include <towpath/kv/client/page_copy.hpp>
#include <towpath/kv/key_contents.hpp>
#include <towpath/kv/limits.hpp>
#include <towpath/kv/tiers/disk/direct_read.hpp>

#include <algorithm>
#include <array>

namespace towpath::kv {
namespace {

struct verb_facts {
  std::string_view name;
  wire_verb first_request;
};

constexpr std::array<verb_facts, 13> verbs{{{"lookup", wire_verb::lookup},
                                            {"contains", wire_verb::probe},
                                            {"is_being_stored", wire_verb::probe},
                                            {"remove", wire_verb::remove},
                                            {"pin", wire_verb::pin},
                                            {"load", wire_verb::pin},
                                            {"allocate", wire_verb::allocate},
                                            {"store", wire_verb::allocate},
                                            {"flush", wire_verb::flush},
                                            {"the transfer", wire_verb::place},
                                            {"the copy", wire_verb::heartbeat},
                                            {"joining the group", wire_verb::join},
                                            {"holders", wire_verb::locate}}};

const verb_facts& facts_of(kv_verb verb) {
  return verbs.at(static_cast<std::size_t>(verb));
}

bool writes(kv_verb verb) {
  return facts_of(verb).first_request == wire_verb::allocate;
}

bool moves_bytes(kv_verb verb) {
  return verb == kv_verb::load || verb == kv_verb::store;
}

copy_direction direction_of(kv_verb verb) {
  return writes(verb) ? copy_direction::pack : copy_direction::unpack;
}

error unfitting_reply() {
  return fail(errc::protocol, "the node's reply does not fit the request");
}

error timed_out(kv_verb verb, duration timeout, bool copying) {
  return fail(
      errc::timeout, "{} did not end within {}: {}", facts_of(verb).name, format_duration(timeout),
      copying ? "its bytes were still being copied"

      : verb == kv_verb::flush ? "the slower tiers are still writing, or the node does not answer"
      : writes(verb)           ? "the node does not answer, or leases hold all of its room"
                               : "the node does not answer");
}

} // namespace

error unknown_lease() {
  return fail(errc::stale_handle, "the lease is not held: it was released, or used up by a store");
}

client_session::client_session(block_geometry geometry)
    : geometry_(std::move(geometry)), shape_(shape_digest(geometry_.model())) {}

operation_id client_session::submit(const kv_call& call, time_point now, call_share share) {
  const operation_id id{++last_number_};
  auto& work = operations_[id];
  work.verb = call.verb;
  work.keys = call.keys;
  work.deadline = deadline_after(now, call.timeout);
  work.timeout = work.deadline - now;
  work.from_tier = call.from_tier;
  work.to_tier = call.to_tier;
  work.group = call.group;
  work.on_layer = call.on_layer;
  work.offset = share.keys ? share.keys->first : 0;
  work.round = share.keys ? call_round::again : call_round::first;
  work.share = std::move(share);
  deadlines_.emplace(work.deadline, id);
  if (const auto started = start(id, work, call, now); !started)
    end(id, started.error());
  return id;
}

status client_session::start(operation_id id, operation& work, const kv_call& call,
                             time_point now) {
  if (lost_)
    return *lost_;
  if (call.lease != lease_id{})
    TOWPATH_CHECK(take_lease(work, call.lease));
  if (operations_.size() > max_operations_per_client)
    return fail(errc::overloaded, "{} operations are in flight, which is the limit",
                max_operations_per_client);
  if (work.keys.size() != 0 && work.keys.internals().shape != shape_)
    return fail(errc::invalid_argument,
                "the keys were made for a model with another dtype, block size or layers");
  const auto* geometry = geometry_.of_group(work.keys.internals().group);
  const bool needs_layers = facts_of(work.verb).first_request == wire_verb::pin ||
                            writes(work.verb) || work.verb == kv_verb::place;
  if (geometry == nullptr || (needs_layers && geometry->own_layers().empty()))
    return fail(errc::invalid_argument,
                "the keys are for group {}, of which this client has no layer",
                work.keys.internals().group);
  if (work.group.size() > max_name_bytes)
    return fail(errc::invalid_argument, "a group's name has at most {} bytes", max_name_bytes);
  if (work.verb == kv_verb::copy) {
    TOWPATH_TRY(copy, plan_page_copy(geometry_of(work), call));
    work.outcome.blocks = copy->pages.size();
    effects_.transfers.push_back({id, work.transfer = copy, work.deadline});
    return {};
  }
  if (work.verb == kv_verb::flush) {
    flushes_.insert(id);
    start_flushes();
    return {};
  }
  const auto direction = direction_of(work.verb);
  TOWPATH_CHECK(check_call_size(work.keys.size(), geometry_of(work).part(direction).size()));
  if (moves_bytes(work.verb)) {
    TOWPATH_TRY(binding, geometry_of(work).bind(call.tensors, work.keys.size(), direction));
    const scoped_backend chosen{call.backends};
    TOWPATH_TRY(kernels, select_copy_kernels());
    work.binding = std::move(binding);
    work.kernels = kernels;
    work.gpu = call.gpus ? call.gpus->tensors : gpu::access{};
    // Ranks would each read all of a block, where the node reads it once for all of them.
    work.reads_files = work.verb == kv_verb::load && work.gpu && !files_have_failed_ &&
                       geometry_.rank().world_size == 1 &&
                       disk::can_read_directly(*work.binding.layout);
  }
  if (work.granted)
    use_lease(id, work, now);
  else if (work.share.locate)
    ask(id, work, wire_verb::locate, now);
  else if (writes(work.verb) && geometry->part(direction).empty())
    // Another rank stores all of this one's heads.
    return on_grant(id, work, {}, now);
  else
    ask(id, work, facts_of(work.verb).first_request, now);
  return {};
}

const block_geometry& client_session::geometry_of(const operation& work) const {
  return *geometry_.of_group(work.keys.internals().group);
}

status client_session::take_lease(operation& work, lease_id id) {
  if (!holds(id))
    return unknown_lease();
  const auto found = leases_.find(id);
  if (!moves_bytes(work.verb) || found->second->writable != writes(work.verb))
    return fail(errc::invalid_argument, "load takes a lease from pin, and store one from allocate");
  work.lease = id;
  work.granted = found->second;
  work.keys = work.granted->keys;
  work.offset = work.granted->offset;
  work.owns_lease = writes(work.verb);
  // A store owns its lease from here on, so that nobody can give the space back under its copy.
  if (work.owns_lease)
    found->second = nullptr;
  return {};
}

void client_session::ask(operation_id id, operation& work, wire_verb verb, time_point now) {
  const auto& keys = work.keys.internals();
  const auto rest = std::span{keys.blocks}.first(work.end()).subspan(work.offset);
  request message{.verb = verb,
                  .keys = {rest.begin(), rest.end()},
                  .purpose = work.share.locate.value_or(locate_purpose{}),
                  .cached = static_cast<std::uint32_t>(work.share.cached -
                                                       std::min(work.share.cached, work.offset)),
                  .request_id = work.share.request_id};
  if (verb >= wire_verb::pin) {
    message.timeout_ms = static_cast<std::uint32_t>(std::clamp<std::int64_t>(
        std::chrono::ceil<std::chrono::milliseconds>(work.deadline - now).count(), 0, UINT32_MAX));
    message.space = {keys.model, keys.revision, keys.tenant, geometry_of(work).block_bytes(),
                     geometry_of(work).cells()};
    message.part = geometry_of(work).part(direction_of(work.verb));
    message.round = work.round;
    message.purges = work.purges;
    // Layer by layer, nothing is ready until all blocks have been read.
    message.streaming = work.verb == kv_verb::load && !work.on_layer ? 1 : 0;
    message.reads_files = work.reads_files ? 1 : 0;
    message.from_tier = work.from_tier;
    message.to_tier = work.to_tier;
    message.group = work.group;
    message.rank = geometry_.rank();
  }
  message.chained = keys.chained ? 1 : 0;
  if (keys.chained && work.offset != 0)
    message.parent.push_back(keys.blocks[work.offset - 1]);
  else if (keys.parent)
    message.parent.push_back(*keys.parent);
  send_request(id, work, message);
  // Releasing also withdraws a request that waits.
  work.owns_lease = verb >= wire_verb::pin && verb <= wire_verb::flush;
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
  work.asked = message.verb;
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
    stop(id, fail(errc::cancelled, "{} was cancelled", facts_of(found->second.verb).name));
}

status client_session::release(lease_id id) {
  if (!holds(id))
    return unknown_lease();
  const auto found = leases_.find(id);
  if (found->second->grant.blocks != 0)
    send_notice({.verb = wire_verb::release, .lease = id});
  leases_.erase(found);
  return {};
}

bool client_session::holds(lease_id id) const {
  const auto found = leases_.find(id);
  return found != leases_.end() && found->second;
}

void client_session::on_frame(const frame& received, time_point now) {
  const auto awaited = calls_.extract(received.call);
  if (awaited.empty())
    return;
  const auto id = awaited.mapped();
  auto answer = decode_reply(received.payload);
  const auto handled =
      answer ? on_reply(id, operations_.at(id), std::move(*answer), now) : status{answer.error()};
  if (!handled)
    end(id, handled.error());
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

status client_session::on_reply(operation_id id, operation& work, reply answer, time_point now) {
  if (answer.failure.code != errc{})
    return answer.failure;
  const auto asked_for = work.end() - work.offset;
  if (std::max({answer.blocks, answer.refused, answer.onward}) > asked_for)
    return unfitting_reply();
  switch (work.asked) {
  case wire_verb::pin:
  case wire_verb::allocate:
    return on_grant(id, work, std::move(answer), now);
  case wire_verb::commit:
    leases_.erase(work.lease);
    work.owns_lease = false;
    work.outcome.blocks += answer.blocks;
    work.lost += answer.refused;
    end_round(id, work, now);
    return {};
  case wire_verb::locate: {
    const auto fits = [&](const holder_run& run) {
      return run.holder < answer.holders.size() && run.first < run.end && run.end <= asked_for;
    };
    if (answer.addresses.size() != answer.holders.size() || !std::ranges::all_of(answer.runs, fits))
      return unfitting_reply();
    for (const auto& run : answer.runs)
      if (work.verb == kv_verb::find_holders && run.first == 0)
        work.outcome.holders.push_back({answer.addresses[run.holder], run.end});
    std::ranges::stable_sort(work.outcome.holders, std::greater{}, &kv_holder::blocks);
    work.located = std::move(answer);
    succeed(id);
    return {};
  }
  case wire_verb::join:
    ask(id, work, wire_verb::acknowledge, now);
    return {};
  case wire_verb::acknowledge:
    work.outcome.blocks = geometry_.rank().world_size;
    break;
  case wire_verb::probe: {
    if (answer.states.size() != work.keys.size())
      return unfitting_reply();
    const auto wanted =
        work.verb == kv_verb::contains ? block_state::whole : block_state::being_stored;
    for (const auto state : answer.states)
      work.outcome.flags.push_back(state == wanted);
    work.outcome.blocks = std::ranges::count(answer.states, wanted);
    break;
  }
  case wire_verb::lookup:
    work.outcome.blocks = answer.blocks;
    for (std::size_t at = 0; at < answer.blocks; ++at)
      work.outcome.sources.push_back(source_in(answer, at));
    break;
  default:
    work.outcome.blocks += writes(work.verb) ? 0 : answer.blocks;
  }
  work.owns_lease = false;
  if (work.asked == wire_verb::place && answer.onward != 0) {
    work.offset += answer.onward;
    work.round = call_round::onward;
    ask(id, work, wire_verb::place, now);
  } else {
    succeed(id);
  }
  return {};
}

status client_session::on_grant(operation_id id, operation& work, reply grant, time_point now) {
  const bool writable = writes(work.verb);
  const auto width = geometry_of(work).part(direction_of(work.verb)).size();
  const auto in_request = [&work](std::uint32_t at) { return work.offset + at < work.keys.size(); };
  const bool in_files = !grant.files.blocks.empty();
  if ((in_files ? !work.reads_files || grant.files.blocks.size() != grant.blocks
                : grant.locations.locations.size() != grant.blocks) ||
      (writable
           ? grant.leased.size() != grant.blocks || !std::ranges::all_of(grant.leased, in_request)
           : grant.checksums.size() != grant.blocks * width))
    return unfitting_reply();
  if (work.lease == lease_id{})
    work.lease = lease_id{++last_number_};
  if (grant.blocks != 0 && !in_files) {
    const auto interval = std::chrono::milliseconds{std::max(grant.heartbeat_ms, 1U)};
    if (leases_.empty() || next_heartbeat_ == never)
      next_heartbeat_ = now + interval;
    heartbeat_interval_ = interval;
  }
  // Only while it gains ground: two stores could otherwise evict each other's rounds for ever.
  work.another_round =
      grant.onward != 0 || (grant.limited != 0 && grant.refused < work.left_by_last_round);
  work.left_by_last_round = grant.refused;
  if (work.round == call_round::first)
    work.purges = grant.purges;
  work.granted =
      std::make_shared<held_lease>(held_lease{writable, work.keys, std::move(grant), work.offset});
  if (moves_bytes(work.verb)) {
    leases_.emplace(work.lease, nullptr);
    work.owns_lease = true;
    use_lease(id, work, now);
    return {};
  }
  leases_.emplace(work.lease, work.granted);
  work.owns_lease = false;
  work.outcome = {.blocks = work.granted->grant.blocks,
                  .refused = work.granted->grant.refused,
                  .lease = work.lease};
  succeed(id);
  return {};
}

void client_session::use_lease(operation_id id, operation& work, time_point now) {
  const auto& grant = work.granted->grant;
  work.outcome.refused = grant.refused;
  if (grant.blocks == 0)
    return end_round(id, work, now);
  work.transfer = std::make_shared<transfer_request>();
  auto& transfer = *work.transfer;
  transfer.direction = writes(work.verb) ? transfer_direction::write : transfer_direction::read;
  transfer.remote = grant.locations;
  transfer.layout = work.binding.layout;
  transfer.kernels = work.kernels;
  transfer.gpu = work.gpu;
  transfer.pages.reserve(grant.blocks);
  for (std::size_t at = 0; at < grant.blocks; ++at)
    transfer.pages.push_back(
        work.binding.pages[work.offset + (writes(work.verb) ? grant.leased[at] : at)]);
  if (!grant.files.blocks.empty()) {
    transfer.local_work = std::bind_front(disk::read_directly, grant.files);
  } else if (work.on_layer && !work.another_round) {
    transfer.stage_ends = work.binding.layer_ends;
    transfer.on_stage = work.on_layer;
  }
  effects_.transfers.push_back({id, work.transfer, work.deadline});
}

/// Goes on to the next round, to the tier that a store is for, or to the end.
void client_session::end_round(operation_id id, operation& work, time_point now) {
  const auto onward = work.granted->grant.onward;
  const bool places = writes(work.verb) && !work.to_tier.empty() && work.to_tier != "memory" &&
                      !geometry_of(work).part(copy_direction::pack).empty();
  if (!work.another_round && !places)
    return succeed(id);
  give_back(work);
  if (!work.another_round) {
    work.offset = 0;
    work.round = call_round::again;
    return ask(id, work, wire_verb::place, now);
  }
  work.offset += onward;
  work.round = work.offset != 0 ? call_round::onward : call_round::again;
  ask(id, work, facts_of(work.verb).first_request, now);
}

void client_session::give_back(operation& work) {
  if (!std::exchange(work.owns_lease, false))
    return;
  // Frames keep their order, so this also undoes a request whose reply is still on its way.
  if (!work.granted || work.granted->grant.blocks != 0)
    send_notice({.verb = wire_verb::release, .lease = work.lease});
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
  if (work.granted && !work.granted->grant.files.blocks.empty() && now < work.deadline)
    return end_direct_round(id, work, report, now);
  if (!report)
    return end(id,
               now >= work.deadline ? timed_out(work.verb, work.timeout, true) : report.error());
  if (work.verb == kv_verb::copy)
    return succeed(id);
  if (writes(work.verb))
    return send_request(id, work,
                        {.verb = wire_verb::commit,
                         .lease = work.lease,
                         .checksums = std::move(report->checksums)});
  const auto right = verify_load(work, *report);
  work.outcome.blocks += right;
  work.another_round = work.another_round && right == work.granted->grant.onward;
  end_round(id, work, now);
}

/// No lease keeps a block in its file, so what was not read right is asked of the node, which knows
/// whether it is damaged or gone.
void client_session::end_direct_round(operation_id id, operation& work,
                                      const result<transfer_report>& report, time_point now) {
  const auto& grant = work.granted->grant;
  const auto wrong = report ? damaged_blocks(work, *report) : std::vector<std::uint32_t>{0};
  const auto right = wrong.empty() ? grant.blocks : wrong.front();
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

/// Returns how many leading blocks are right.
std::size_t client_session::verify_load(const operation& work, const transfer_report& report) {
  const auto wrong = damaged_blocks(work, report);
  for (const auto block : wrong)
    send_notice({.verb = wire_verb::report_damage, .lease = work.lease, .damaged = block});
  return wrong.empty() ? report.current : wrong.front();
}

std::vector<std::uint32_t> client_session::damaged_blocks(const operation& work,
                                                          const transfer_report& report) {
  const auto width = work.binding.layout->checksums;
  const auto& expected = work.granted->grant.checksums;
  std::vector<std::uint32_t> wrong;
  for (std::uint32_t block = 0; block < report.current; ++block) {
    const auto first = static_cast<std::ptrdiff_t>(std::size_t{block} * width);
    if (!std::equal(
            expected.begin() + first, expected.begin() + first + width,
            report.checksums.begin() + first,
            [](std::uint64_t sealed, std::uint64_t found) { return sealed == seal(found); }))
      wrong.push_back(block);
  }
  return wrong;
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
    stop(id, timed_out(work.verb, work.timeout, work.transfer != nullptr));
  }
  if (!leases_.empty() && now >= next_heartbeat_) {
    send_notice({.verb = wire_verb::heartbeat});
    next_heartbeat_ = now + heartbeat_interval_;
  }
}

time_point client_session::next_wakeup() const {
  return std::min(leases_.empty() || lost_ ? never : next_heartbeat_,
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
  if (writes(work.verb)) {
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
  effects_.endings.push_back({id, std::move(outcome), std::move(work.located)});
  flushes_.erase(id);
  start_flushes();
}

} // namespace towpath::kv
