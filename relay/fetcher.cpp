#include <towpath/relay/fetcher.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>

#include <algorithm>

namespace towpath::detail::relay {
namespace {

using namespace std::chrono_literals;

// NCCL may take this long to open a channel.
constexpr duration open_timeout = 30s;
constexpr duration ticket_timeout = 5s;

constexpr int max_tries = 5;

std::pair<std::string, incarnation> key_of(const relay_metadata& metadata) {
  return {metadata.address, metadata.sender};
}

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
  auto sender = peers_.find(key);
  if (sender == peers_.end()) {
    sender = peers_.emplace(key, peer{peer_link{{{key.first}, path_names_, open_timeout}}}).first;
    connecting_.insert(key);
  }
  sender->second.gets.insert(id);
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
  if (const auto cause = known.staged_because.find(known.link->path);
      cause != known.staged_because.end())
    route.reasons.push_back("the sender stages: " + cause->second);
  return route;
}

void fetcher::advance(time_point now) {
  for (auto next = connecting_.begin(); next != connecting_.end();) {
    const auto key = *next++;
    auto& sender = peers_.at(key);
    if (sender.link && now >= sender.connection.next_wakeup()) {
      host_.close(*sender.link);
      links_.erase(*std::exchange(sender.link, std::nullopt));
    }
    if (!sender.link && sender.gets.empty() && sender.connection.is_waiting()) {
      connecting_.erase(key);
      peers_.erase(key);
    } else if (const auto attempt = sender.connection.advance(now)) {
      host_.connect(attempt->address, {control::service::relay, key.second, attempt->transport},
                    sender.connection.transport_index(), ticket_timeout,
                    [this, key](const result<link_id>& link) { on_dialed(key, link); });
    }
  }
}

time_point fetcher::next_wakeup() const {
  auto next = never;
  for (const auto& key : connecting_)
    next = std::min(next, peers_.at(key).connection.next_wakeup());
  return next;
}

void fetcher::on_dialed(const peer_key& key, const result<link_id>& link) {
  if (!link)
    return on_attempt_failed(key, link.error(), link.error().code == errc::no_capable_backend);
  auto& sender = peers_.at(key);
  sender.connection.on_ticket(host_.time());
  sender.link = *link;
  links_.emplace(*link, key);
}

/// Once every path has been tried, only a sender that is silent is worth another round.
void fetcher::on_attempt_failed(const peer_key& key, const error& reason, bool path_failed) {
  auto& sender = peers_.at(key);
  const auto now = host_.time();
  sender.connection.on_failed(reason, now);
  if (sender.connection.next_wakeup() <= now)
    return;
  if (path_failed)
    fail_peer(key, {errc::unreachable, sender.connection.failure()->message});
  else if (reason.code != errc::timeout)
    fail_peer(key, reason);
}

void fetcher::fail_peer(const peer_key& key, const error& reason) {
  connecting_.erase(key);
  const auto failed = peers_.extract(key);
  for (const auto id : failed.mapped().gets)
    stop(gets_.at(id), reason);
}

void fetcher::on_opened(link_id link) {
  const auto& key = links_.at(link);
  auto& sender = peers_.at(key);
  sender.connection.on_opened();
  connecting_.erase(key);
  say_alive(link);
  for (const auto id : sender.gets)
    if (auto& work = gets_.at(id); !work.pull)
      open(work);
}

void fetcher::say_alive(link_id link) {
  host_.post_frame(link, {frame_kind::notice, 0, encode(request{.wanted = verb::alive})});
}

void fetcher::on_closed(link_id link, const error& reason) {
  const auto key = links_.extract(link).mapped();
  auto& sender = peers_.at(key);
  sender.link.reset();
  if (!sender.connection.is_open())
    return on_attempt_failed(key, reason, true);
  if (reason.code != errc::io && reason.code != errc::unreachable)
    return fail_peer(key,
                     fail(errc::peer_lost, "lost the sender at {}: {}", key.first, reason.message));
  connecting_.insert(key);
  for (const auto id : std::set{sender.gets}) {
    auto& work = gets_.at(id);
    work.link.reset();
    if (work.pull && !work.pull->gate.stop())
      continue;
    work.pull = nullptr;
    restart(work, reason);
  }
  if (reason.code == errc::io)
    return sender.connection.on_failed(reason, host_.time());
  log(log_level::warning, "the {} path to {} has failed: {}", path_names_[link.path], key.first,
      reason.message);
  on_attempt_failed(key, reason, true);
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
  auto& sender = peer_of(work);
  if (!sender.link || !sender.connection.is_open())
    return;
  work.link = sender.link;
  work.index = 0;
  work.position = 0;
  auto message = request_for(work, verb::open);
  message.mode = work.order.borrow                                 ? read_mode::borrow
                 : sender.staged_because.contains(work.link->path) ? read_mode::staged_copy
                                                                   : read_mode::copy;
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
  if (work.order.borrow)
    return lend(work);
  if (work.granted.has_bytes == 0) {
    proceed(work);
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
    TOWPATH_TRY(mapped, host_.path(work.link->path).map(work.link->channel, tensor));
    lent.views.back() = std::move(mapped.view);
    memory->push_back(std::move(mapped.hold));
  }
  const auto id = work.order.facts.id;
  borrowed_.emplace(id, borrowed{*work.link, request_for(work, verb::received)});
  lent.lease = host_.make_lease(id, std::move(memory));
  end(work, {}, std::move(lent));
  return {};
}

void fetcher::proceed(get& work) {
  const auto& destinations = work.order.destinations;
  for (; work.index < destinations.size() && work.position == destinations[work.index].bytes();
       ++work.index)
    work.position = 0;
  if (work.index == destinations.size())
    return ask(work, request_for(work, verb::confirm));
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
  pull->kernels = work.order.kernels;
  pull->gpu = work.order.gpu;
  if (!pull->gpu && host_.path(work.link->path).batches_pulls())
    for (auto next = work.index + 1;
         next < destinations.size() &&
         work.offsets[next] + destinations[next].bytes() <= work.granted.ready;
         ++next)
      pull->further.emplace_back(work.granted.tensors[next], destinations[next]);
  host_.pull(*work.link, pull, work.order.may_stall,
             [this, id = work.order.facts.id, pull](const status& outcome) {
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
  if (outcome.error().code == errc::not_implemented)
    peer_of(work).staged_because[work.link->path] = outcome.error().message;
  // Asking again also finds the true cause, if the put was aborted or the sender has died.
  restart(work, outcome.error());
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
  if (!outcome && work.link)
    host_.post_frame(*work.link, {frame_kind::notice, 0, encode(request_for(work, verb::abandon))});
  calls_.erase(work.call);
  if (const auto sender = peers_.find(key_of(work.order.metadata)); sender != peers_.end())
    sender->second.gets.erase(id);
  operations_.end(id, outcome, std::move(tensors));
}

} // namespace towpath::detail::relay
