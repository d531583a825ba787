#include <towpath/relay/fetcher.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/staging.hpp>

#include <algorithm>

namespace towpath::detail::relay {
namespace {

constexpr int max_tries = 5;

// `explain` knows of each of a sender's last so many puts why it was staged.
constexpr std::size_t remembered_puts = 256;

} // namespace

void fetcher::start(get_order order) {
  const auto id = order.facts.id;
  const auto on_stop = [this, id](error reason) {
    auto& work = gets_.at(id);
    if (reason.code == errc::timeout)
      reason.message += fmt::format(": the sender at {} {}", work.order.metadata.address,
                                    !work.link  ? "cannot be reached"
                                    : work.pull ? "is still sending"
                                                : "does not answer, or has no credit for the put");
    stop(work, reason);
  };
  if (!operations_.add(order.facts, host_.time(), on_stop))
    return;
  const auto key = key_of(order.metadata);
  auto& work = gets_[id];
  work.offsets = packed_offsets(order.metadata.tensors);
  work.order = std::move(order);
  reach(key).gets.insert(id);
  open(work);
}

void fetcher::release(operation_id borrow) {
  if (const auto held = borrowed_.extract(borrow))
    host_.post_frame(held.mapped().link,
                     {frame_kind::notice, 0, encode(held.mapped().release_notice)});
}

std::optional<relay_route> fetcher::route_to(const relay_metadata& sender) const {
  const auto found = peers_.find(key_of(sender));
  if (found == peers_.end() || !found->second.connection.is_open())
    return std::nullopt;
  const auto& known = found->second;
  relay_route route{known.connection.transport()};
  for (const auto& each : known.connection.passed_over())
    route.reasons.push_back(each.message);
  const auto& puts = known.latest_puts;
  const auto got = std::find_if(puts.rbegin(), puts.rend(),
                                [&sender](const auto& each) { return each.first == sender.put; });
  if (got != puts.rend() && !got->second.empty())
    route.reasons.push_back("the sender stages: " + got->second);
  const auto slots = slots_.find(*known.link);
  const bool is_known =
      got != puts.rend() || (slots != slots_.end() && slots->second->has_received(sender.put));
  for (const auto& [refused, cause] : known.always_staged)
    if (!is_known && std::get<0>(refused) == known.link->path)
      route.reasons.push_back("the sender stages: " + cause);
  return route;
}

void fetcher::restart_gets(peer& sender, link_id link, const error& reason) {
  for (const auto id : std::set{sender.gets}) {
    auto& work = gets_.at(id);
    if (work.link != link)
      continue;
    work.link.reset();
    if (work.pull && !work.pull->gate.stop())
      continue;
    work.pull = nullptr;
    restart(work, reason);
  }
}

fetcher::peer& fetcher::peer_of(const get& work) {
  return peers_.at(key_of(work.order.metadata));
}

void fetcher::restart(get& work, const error& cause) {
  calls_.erase(work.call);
  if (++work.tries == max_tries)
    return end(work, about("from " + work.order.metadata.address, cause));
  open(work);
}

void fetcher::open(get& work) {
  end_claim(work, slot_phase::offered);
  auto& sender = peer_of(work);
  if (!sender.link || !sender.connection.is_open())
    return;
  work.link = sender.link;
  work.index = 0;
  work.position = 0;
  if (claim(work))
    return;
  auto message = request_for(work, verb::open);
  if (const auto lasting = sender.always_staged.find(way_of(work));
      lasting != sender.always_staged.end() && !work.order.borrow)
    work.staged_because = lasting->second;
  message.mode = work.order.borrow             ? read_mode::borrow
                 : work.staged_because.empty() ? read_mode::copy
                                               : read_mode::staged_copy;
  if (message.mode == read_mode::copy && work.timed && work.timed->wants_staging &&
      slots_.contains(*work.link))
    message.mode = read_mode::faster_copy;
  ask(work, message);
}

request fetcher::request_for(const get& work, verb wanted) const {
  return {.wanted = wanted,
          .rank = rank_,
          .put = work.order.metadata.put,
          .secret = work.order.metadata.secret,
          .receiver = self_,
          .get = work.order.facts.id,
          .have = work.granted.ready,
          .takes_bytes = !work.order.gpu && !work.order.may_stall};
}

void fetcher::ask(get& work, request message) {
  work.call = ++last_call_;
  work.asked = message.wanted;
  calls_.emplace(work.call, work.order.facts.id);
  host_.post_frame(*work.link, {frame_kind::request, work.call, encode(message)});
}

void fetcher::on_frame(link_id link, const frame& received) {
  // A sender's only notice asks whether we still run.
  if (received.kind == frame_kind::notice)
    return say_alive(link);
  if (received.call == join_call)
    return on_joined(link, received);
  const auto awaited = calls_.find(received.call);
  if (awaited == calls_.end() || gets_.at(awaited->second).link != link)
    return;
  auto& work = gets_.at(calls_.extract(awaited).mapped());
  auto answer = decode_reply(received.payload);
  if (const auto handled = answer ? on_reply(work, std::move(*answer)) : answer.error(); !handled)
    end(work, handled);
}

void fetcher::on_refused(std::uint64_t call, const error& reason) {
  // For a channel that is closing, `on_closed` follows and knows the cause.
  if (const auto awaited = calls_.find(call);
      awaited != calls_.end() && reason.code != errc::peer_lost)
    end(gets_.at(awaited->second), reason);
}

status fetcher::on_reply(get& work, reply answer) {
  if (answer.failure.code == bytes_moved && work.asked != verb::open) {
    open(work);
    return {};
  }
  if (answer.failure.code == errc::out_of_memory && !work.staged_because.empty())
    answer.failure.message += ". It is staged because " + work.staged_because;
  if (answer.failure.code != errc{})
    return answer.failure;
  if (work.asked == verb::confirm) {
    end(work, {});
    return {};
  }
  if (work.asked == verb::more) {
    work.granted.ready = answer.ready;
    proceed(work);
    return {};
  }
  const auto as_described = [](const remote_tensor& offered, const tensor_description& described) {
    return offered.type == described.type && offered.shape == described.shape;
  };
  if (!std::ranges::equal(answer.tensors, work.order.metadata.tensors, as_described) ||
      (answer.has_bytes != 0 && (answer.bytes.size() != work.offsets.back() || work.order.gpu)))
    return fail(errc::invalid_argument, "the metadata does not describe the sender's tensors");
  work.granted = std::move(answer);
  note_grant(work);
  if (work.order.borrow)
    return lend(work);
  if (work.granted.has_bytes == 0) {
    begin_reading(work);
    return {};
  }
  for (std::size_t index = 0; index < work.order.destinations.size(); ++index)
    if (const auto& into = work.order.destinations[index]; into.elements() != 0)
      scatter(into, &work.granted.bytes[work.offsets[index]], {0, into.bytes()},
              {work.order.kernels.cached, 1});
  host_.post_frame(*work.link, {frame_kind::notice, 0, encode(request_for(work, verb::received))});
  end(work, {});
  return {};
}

status fetcher::lend(get& work) {
  pooled_tensors lent;
  auto memory = std::make_shared<std::vector<std::shared_ptr<void>>>();
  for (const auto& tensor : work.granted.tensors) {
    lent.views.push_back(tensor.view_at(nullptr));
    if (lent.views.back().elements() == 0)
      continue;
    TOWPATH_TRY(mapped, host_.path(work.link->path)->map(work.link->channel, tensor));
    lent.views.back() = std::move(mapped.view);
    memory->push_back(std::move(mapped.hold));
  }
  const auto id = work.order.facts.id;
  borrowed_.emplace(id, borrowed{*work.link, request_for(work, verb::received)});
  lent.lease = host_.make_lease(id, std::move(memory));
  end(work, {}, std::move(lent));
  return {};
}

bool fetcher::reads_process(const get& work) {
  return std::ranges::any_of(work.granted.tensors, [](const remote_tensor& each) {
    return each.region != arena_region && each.view_at(nullptr).elements() != 0;
  });
}

void fetcher::begin_reading(get& work) {
  const auto on_gpu = [](const remote_tensor& each) { return !each.key.empty(); };
  const auto is_strided = [](const remote_tensor& each) {
    return !each.view_at(nullptr).is_contiguous();
  };
  const auto& sources = work.granted.tensors;
  if (work.timed || work.offsets.back() < read_chooser::min_bytes || work.order.gpu ||
      !slots_.contains(*work.link) || std::ranges::any_of(sources, on_gpu) || !reads_process(work))
    return proceed(work);
  const std::size_t chooser = std::ranges::any_of(sources, is_strided) ? 1 : 0;
  work.timed = {chooser, peer_of(work).choosers.at(chooser).choose(), host_.time()};
  if (work.timed->wants_staging)
    open(work);
  else
    proceed(work);
}

void fetcher::proceed(get& work) {
  const auto& destinations = work.order.destinations;
  for (; work.index < destinations.size() && work.position == destinations[work.index].bytes();
       ++work.index)
    work.position = 0;
  if (work.index == destinations.size())
    return work.claimed_in ? confirm_claim(work) : ask(work, request_for(work, verb::confirm));
  const auto& into = destinations[work.index];
  const auto start = work.offsets[work.index];
  auto ready = std::clamp<std::uint64_t>(work.granted.ready, start, start + into.bytes()) - start;
  ready -= ready % size_of(into.type);
  if (ready <= work.position)
    return ask(work, request_for(work, verb::more));
  const auto pull = work.pull = std::make_shared<pull_request>();
  pull->source = work.granted.tensors[work.index];
  pull->destination = into;
  pull->range = {work.position, ready};
  pull->gpu = work.order.gpu;
  if (!pull->gpu && host_.path(work.link->path)->batches_pulls())
    for (auto next = work.index + 1;
         next < destinations.size() &&
         work.offsets[next] + destinations[next].bytes() <= work.granted.ready;
         ++next)
      pull->further.emplace_back(work.granted.tensors[next], destinations[next]);
  start_pull(work);
}

void fetcher::start_pull(get& work) {
  work.pull->kernels = work.order.kernels;
  host_.pull(*work.link, work.pull, work.order.may_stall,
             [this, id = work.order.facts.id, pull = work.pull](const status& outcome) {
               on_pulled(id, pull, outcome);
             });
}

void fetcher::on_pulled(operation_id id, const std::shared_ptr<pull_request>& pull,
                        const status& outcome) {
  const auto found = gets_.find(id);
  if (found == gets_.end() || found->second.pull != pull)
    return;
  auto& work = found->second;
  work.pull = nullptr;
  if (work.stopping)
    return end(work, *work.stopping);
  if (!work.link)
    return restart(work, fail(errc::io, "the link failed during the transfer"));
  if (outcome) {
    work.index += pull->further.size();
    work.position = pull->further.empty() ? pull->range.end : pull->further.back().second.bytes();
    return proceed(work);
  }
  if (outcome.error().code == errc::invalid_argument || outcome.error().code == errc::protocol)
    return end(work, outcome);
  auto cause = outcome.error();
  if (cause.code == errc::not_implemented || cause.code == stage_this_time) {
    ask_for_staging(work, *pull, cause);
    if (work.granted.failure.message == too_large_to_stage)
      cause = fail(errc::out_of_memory, "{}, and {}", cause.message, too_large_to_stage);
  }
  // Asking again also finds the true cause, if the put was aborted or the sender has died.
  restart(work, cause);
}

fetcher::way fetcher::way_of(const get& work) {
  const auto device = work.order.gpu ? work.order.gpu.way->id() : device_id{};
  return {work.link->path, device.kind, device.index};
}

void fetcher::ask_for_staging(get& work, const pull_request& failed, const error& cause) {
  work.staged_because = cause.message;
  // Gets into a GPU mostly come from one, and a refusal to read host memory says nothing of those.
  if (cause.code == errc::not_implemented && !(work.order.gpu && failed.source.key.empty())) {
    peer_of(work).always_staged[way_of(work)] = cause.message;
    if (const auto slots = slots_.find(*work.link); slots != slots_.end() && !work.order.gpu)
      slots->second->keep_to_arena();
  }
}

void fetcher::note_grant(const get& work) {
  const auto& senders_cause = work.granted.failure.message;
  const bool is_our_wish = senders_cause.empty() && work.granted.has_bytes == 0;
  auto& known = peer_of(work).latest_puts;
  if (known.size() == remembered_puts)
    known.pop_front();
  known.emplace_back(work.order.metadata.put, is_our_wish ? work.staged_because
                                              : senders_cause == too_large_to_stage
                                                  ? ""
                                                  : senders_cause);
  // The sender logs its own reasons.
  if (is_our_wish && !work.staged_because.empty())
    note_warning("relay_staging", work.staged_because,
                 "a relay has its sender stage tensors: " + work.staged_because, 1,
                 work.order.gpu ? log_level::warning : log_level::info);
}

void fetcher::stop(get& work, const error& reason) {
  if (work.stopping)
    return;
  if (work.pull && !work.pull->gate.stop())
    work.stopping = reason;
  else
    end(work, reason);
}

void fetcher::end(get& work, const status& outcome, pooled_tensors tensors) {
  const auto id = work.order.facts.id;
  const auto ended = gets_.extract(id);
  if (work.claimed_in)
    end_claim(work, slot_phase::abandoned);
  else if (!outcome && work.link)
    host_.post_frame(*work.link, {frame_kind::notice, 0, encode(request_for(work, verb::abandon))});
  calls_.erase(work.call);
  if (const auto sender = peers_.find(key_of(work.order.metadata)); sender != peers_.end()) {
    sender->second.gets.erase(id);
    if (outcome && work.timed)
      sender->second.choosers.at(work.timed->chooser)
          .record(!reads_process(work), work.offsets.back(), host_.time() - work.timed->began);
  }
  operations_.end(id, outcome, std::move(tensors));
}

} // namespace towpath::detail::relay
