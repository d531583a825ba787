#include <towpath/kv/client_session.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/key_contents.hpp>
#include <towpath/kv/limits.hpp>

#include <array>

namespace towpath::kv {
namespace {

struct verb_facts {
  std::string_view name;
  wire_verb first_request;
};

constexpr std::array<verb_facts, 8> verbs{{{"lookup", wire_verb::lookup},
                                           {"contains", wire_verb::probe},
                                           {"is_being_stored", wire_verb::probe},
                                           {"remove", wire_verb::remove},
                                           {"pin", wire_verb::pin},
                                           {"load", wire_verb::pin},
                                           {"allocate", wire_verb::allocate},
                                           {"store", wire_verb::allocate}}};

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

error unknown_lease() {
  return fail(errc::stale_handle, "the lease is not held: it was released, or used up by a store");
}

error timed_out(kv_verb verb, duration timeout, bool copying) {
  return fail(errc::timeout, "{} did not end within {}: {}", facts_of(verb).name,
              format_duration(timeout),
              copying        ? "its bytes were still being copied"
              : writes(verb) ? "the node does not answer, or leases hold all of its room"
                             : "the node does not answer");
}

} // namespace

client_session::client_session(block_geometry geometry)
    : geometry_(std::move(geometry)), shape_(shape_digest(geometry_.model())) {}

operation_id client_session::submit(const kv_call& call, time_point now) {
  const operation_id id{++last_number_};
  auto& work = operations_[id];
  work.verb = call.verb;
  work.keys = call.keys;
  work.deadline = deadline_after(now, call.timeout);
  work.timeout = work.deadline - now;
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
  if (operations_.size() > max_operations_a_client)
    return fail(errc::overloaded, "{} operations are in flight, which is the limit",
                max_operations_a_client);
  if (work.keys.size() != 0 && work.keys.internals().shape != shape_)
    return fail(errc::invalid_argument,
                "the keys were made for a model with another dtype, block size or layers");
  const auto direction = direction_of(work.verb);
  TOWPATH_CHECK(check_call_size(work.keys.size(), geometry_.part(direction).size()));
  if (moves_bytes(work.verb)) {
    TOWPATH_TRY(binding, geometry_.bind(call.tensors, work.keys.size(), direction));
    const scoped_backend chosen{call.backends};
    TOWPATH_TRY(kernels, select_copy_kernels(binding.device));
    work.binding = std::move(binding);
    work.kernels = kernels;
  }
  if (work.granted)
    use_lease(id, work);
  else if (geometry_.part(direction).empty())
    // Another rank stores all of this one's heads.
    return on_grant(id, work, {}, now);
  else
    ask(id, work, now);
  return {};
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
  work.owns_lease = writes(work.verb);
  // A store owns its lease from here on, so that nobody can give the space back under its copy.
  if (work.owns_lease)
    found->second = nullptr;
  return {};
}

void client_session::ask(operation_id id, operation& work, time_point now) {
  const auto& keys = work.keys.internals();
  request message{.verb = facts_of(work.verb).first_request, .keys = keys.blocks};
  const bool leases = message.verb == wire_verb::pin || message.verb == wire_verb::allocate;
  if (leases) {
    message.chained = keys.chained ? 1 : 0;
    message.timeout_ms = static_cast<std::uint32_t>(std::clamp<std::int64_t>(
        std::chrono::ceil<std::chrono::milliseconds>(work.deadline - now).count(), 0, UINT32_MAX));
    message.space = {keys.model, keys.revision, keys.tenant, geometry_.block_bytes(),
                     geometry_.cells()};
    message.part = geometry_.part(direction_of(work.verb));
    if (keys.parent)
      message.parent.push_back(*keys.parent);
  }
  send_request(id, work, message);
  work.lease = leases ? lease_id{work.call} : lease_id{};
  work.owns_lease = leases;
  work.granted = nullptr;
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
  if (answer.blocks > work.keys.size() || answer.refused > work.keys.size())
    return unfitting_reply();
  if (work.asked == wire_verb::pin || work.asked == wire_verb::allocate)
    return on_grant(id, work, std::move(answer), now);
  work.outcome.blocks += answer.blocks;
  if (work.asked == wire_verb::probe) {
    if (answer.states.size() != work.keys.size())
      return unfitting_reply();
    const auto wanted =
        work.verb == kv_verb::contains ? block_state::whole : block_state::being_stored;
    for (const auto state : answer.states)
      work.outcome.flags.push_back(state == wanted);
    work.outcome.blocks = std::ranges::count(answer.states, wanted);
  }
  if (work.asked == wire_verb::commit) {
    leases_.erase(work.lease);
    work.owns_lease = false;
    if (work.store_again) {
      ask(id, work, now);
      return {};
    }
  }
  succeed(id);
  return {};
}

status client_session::on_grant(operation_id id, operation& work, reply grant, time_point now) {
  const bool writable = writes(work.verb);
  const auto width = geometry_.part(direction_of(work.verb)).size();
  const auto in_request = [&work](std::uint32_t at) { return at < work.keys.size(); };
  if (grant.locations.locations.size() != grant.blocks ||
      (writable
           ? grant.leased.size() != grant.blocks || !std::ranges::all_of(grant.leased, in_request)
           : grant.checksums.size() != grant.blocks * width))
    return unfitting_reply();
  if (work.lease == lease_id{})
    work.lease = lease_id{++last_number_};
  if (grant.blocks != 0) {
    const auto interval = std::chrono::milliseconds{std::max(grant.heartbeat_ms, 1U)};
    if (leases_.empty() || next_heartbeat_ == never)
      next_heartbeat_ = now + interval;
    heartbeat_interval_ = interval;
  }
  // Only while it gains ground: two stores could otherwise evict each other's rounds for ever.
  work.store_again =
      grant.limited != 0 && (!work.store_again || grant.refused < work.outcome.refused);
  work.granted = std::make_shared<held_lease>(held_lease{writable, work.keys, std::move(grant)});
  if (moves_bytes(work.verb)) {
    leases_.emplace(work.lease, nullptr);
    work.owns_lease = true;
    use_lease(id, work);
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

void client_session::use_lease(operation_id id, operation& work) {
  const auto& grant = work.granted->grant;
  work.outcome.refused = grant.refused;
  if (grant.blocks == 0)
    return succeed(id);
  work.transfer = std::make_shared<transfer_request>();
  auto& transfer = *work.transfer;
  transfer.direction = writes(work.verb) ? transfer_direction::write : transfer_direction::read;
  transfer.remote = grant.locations;
  transfer.layout = work.binding.layout;
  transfer.kernels = work.kernels;
  transfer.pages.reserve(grant.blocks);
  for (std::size_t at = 0; at < grant.blocks; ++at)
    transfer.pages.push_back(work.binding.pages[writes(work.verb) ? grant.leased[at] : at]);
  effects_.transfers.push_back({id, work.transfer, work.deadline});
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
  if (!report)
    return end(id,
               now >= work.deadline ? timed_out(work.verb, work.timeout, true) : report.error());
  if (writes(work.verb))
    return send_request(id, work,
                        {.verb = wire_verb::commit,
                         .lease = work.lease,
                         .checksums = std::move(report->checksums)});
  verify_load(work, *report);
  succeed(id);
}

void client_session::verify_load(operation& work, const transfer_report& report) {
  const auto width = work.binding.layout->checksums;
  const auto& expected = work.granted->grant.checksums;
  work.outcome.blocks = report.current;
  for (auto block = report.current; block-- > 0;) {
    const auto first = static_cast<std::ptrdiff_t>(block * width);
    if (std::equal(expected.begin() + first, expected.begin() + first + width,
                   report.checksums.begin() + first,
                   [](std::uint64_t sealed, std::uint64_t found) { return sealed == seal(found); }))
      continue;
    work.outcome.blocks = block;
    send_notice({.verb = wire_verb::report_damage,
                 .lease = work.lease,
                 .damaged = static_cast<std::uint32_t>(block)});
  }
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
    // A store of several rounds may have stored a block again that was evicted between them.
    outcome.blocks = std::min(outcome.blocks, work.keys.size() - outcome.refused);
    outcome.skipped = work.keys.size() - outcome.refused - outcome.blocks;
  }
  end(id, std::move(outcome));
}

void client_session::end(operation_id id, result<kv_outcome> outcome) {
  const auto ended = operations_.extract(id);
  const auto& work = ended.mapped();
  calls_.erase(work.call);
  deadlines_.erase({work.deadline, id});
  if (work.owns_lease) {
    // Frames keep their order, so this also undoes a request whose reply is still on its way.
    if (!work.granted || work.granted->grant.blocks != 0)
      send_notice({.verb = wire_verb::release, .lease = work.lease});
    leases_.erase(work.lease);
  }
  effects_.endings.push_back({id, std::move(outcome)});
}

} // namespace towpath::kv
