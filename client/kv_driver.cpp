#include <towpath/client/kv_driver.hpp>

#include <towpath/control/control_protocol.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/text.hpp>

namespace towpath {
namespace {

// For each address, when there are others to try or a miss will do.
constexpr duration short_connect_timeout = std::chrono::seconds{2};

} // namespace

/// One transport's events. Until its channel has opened they concern only who is connecting.
class kv_driver::link_events final : public transport_events {
public:
  link_events(kv_driver& driver, kv::link_id link, std::string address, connection made)
      : driver_(driver), link_(link), address_(std::move(address)), made_(std::move(made)) {}

  /// On a failure the transport is still the caller's to stop.
  status await_opening(time_point deadline) {
    guard lock{driver_.mutex_};
    driver_.state_changed_.wait_until(lock, deadline,
                                      [this] { return opened_ || driver_.closing_; });
    made_ = {};
    opened_ = opened_.value_or(fail(errc::timeout, "it did not open a channel in time"));
    return *opened_;
  }

  void on_opened(channel_id channel) override {
    guard lock{driver_.mutex_};
    if (opened_ || driver_.closing_ || driver_.session_.links().session(link_) == nullptr)
      return;
    opened_ = status{};
    made_.channel = channel;
    driver_.connections_.emplace(link_, made_);
    driver_.session_.links().on_opened(link_, address_, steady_clock::now());
    driver_.state_changed_.notify_all();
    driver_.settle(std::move(lock));
  }

  void on_frame(channel_id, frame content) override {
    guard lock{driver_.mutex_};
    if (!opened_ || !*opened_)
      return;
    driver_.session_.links().on_frame(link_, content, steady_clock::now());
    if (content.kind == frame_kind::notice)
      driver_.state_changed_.notify_all();
    driver_.settle(std::move(lock));
  }

  void on_closed(channel_id, const error& reason) override {
    guard lock{driver_.mutex_};
    opened_ = opened_.value_or(reason);
    if (*opened_)
      driver_.session_.links().on_closed(link_, reason, steady_clock::now());
    driver_.state_changed_.notify_all();
    driver_.settle(std::move(lock));
  }

private:
  // `close` stops every transport before the driver can end.
  kv_driver& driver_;
  kv::link_id link_;
  std::string address_;
  connection made_;
  std::optional<status> opened_;
};

kv_driver::kv_driver(const kv::block_geometry& geometry, std::vector<std::string> addresses,
                     node_dialer dialer)
    : dialer_(std::move(dialer)), session_(geometry, std::move(addresses), random_token(4) + '-') {}

status kv_driver::open(duration timeout) {
  timer_ = start_thread("towpath-timer", [this] { keep_time(); });
  guard lock{mutex_};
  connect_timeout_ = timeout;
  session_.links().home(steady_clock::now());
  settle(std::move(lock));
  lock = guard{mutex_};
  const auto& outcome = session_.links().first_outcome();
  state_changed_.wait(lock, [&] { return outcome || !connections_.empty(); });
  if (!state_changed_.wait_until(lock, deadline_after(steady_clock::now(), timeout),
                                 [&] { return outcome.has_value(); }))
    return fail(errc::timeout, "the node opened a channel, but does not answer on it");
  return *outcome;
}

void kv_driver::connect(kv::link_id link, const kv::link_target& target, duration timeout) {
  error failure{errc::cancelled, "the cache was closed"};
  std::vector<std::string> reasons;
  for (const auto& address : target.addresses) {
    const auto connected = closing_ ? failure
                                    : connect_to(link, address, target.holder,
                                                 deadline_after(steady_clock::now(), timeout));
    if (connected)
      return;
    failure = connected.error();
    reasons.push_back(failure.message);
  }
  if (reasons.size() > 1)
    failure = fail(errc::unreachable, "no node can be used ({})", join(reasons, "; "));
  guard lock{mutex_};
  session_.links().on_closed(link, failure, steady_clock::now());
  state_changed_.notify_all();
  settle(std::move(lock));
}

status kv_driver::connect_to(kv::link_id link, const std::string& address, incarnation holder,
                             time_point deadline) {
  // Another node is most likely on another machine, so requiring shm means our own.
  const bool any =
      dialer_.required().empty() || (holder != incarnation{} && dialer_.required() == "shm");
  status outcome;
  for (const auto& name : any ? dialer_.transports() : std::vector{dialer_.required()}) {
    const auto ticket = dialer_.attach(address, control::attach_verb, name, deadline, holder);
    if (!ticket && ticket.error().code != errc::no_capable_backend)
      return ticket.error();
    const auto path = ticket ? dialer_.make_path(name) : ticket.error();
    if (!path) {
      outcome = path.error();
      continue;
    }
    const auto events =
        std::make_shared<link_events>(*this, link, address, connection{*path, {}, name});
    (*path)->start(events);
    const auto dialed = (*path)->dial(*ticket);
    const auto opened = events->await_opening(dialed ? deadline : time_point{});
    if (opened)
      return {};
    (*path)->stop();
    outcome = about("node " + address, dialed ? opened.error() : dialed.error());
  }
  return outcome;
}

void kv_driver::close() {
  guard lock{mutex_};
  closing_ = true;
  session_.links().shut(fail(errc::cancelled, "the cache was closed"));
  settle(std::move(lock));
  lock = guard{mutex_};
  state_changed_.wait(lock, [this] { return pending_.empty() && connections_.empty(); });
  std::array executors{std::move(copier_), std::move(fetcher_), std::move(connector_)};
  lock.unlock();
  executors = {};
  timer_changed_.notify_all();
  finish_thread(timer_);
}

std::shared_ptr<kv_driver::pending> kv_driver::submit(kv_call call, bool caller_copies) {
  auto work = std::make_shared<pending>();
  work->caller_copies = caller_copies;
  guard lock{mutex_};
  work->id = session_.submit(std::move(call), steady_clock::now());
  pending_.emplace(work->id, work);
  settle(std::move(lock));
  return work;
}

void kv_driver::wait(pending& work) {
  const auto needs_caller = [&work] { return work.needs_caller.load(); };
  while (!work.done) {
    guard lock{mutex_};
    if (!needs_caller() && !connections_.empty()) {
      const auto path = connections_.begin()->second.path;
      lock.unlock();
      path->poll_briefly(needs_caller);
      lock.lock();
    }
    work.changed.wait(lock, needs_caller);
    if (work.done)
      return;
    work.needs_caller = false;
    const auto transfer = std::exchange(work.transfer, nullptr);
    lock.unlock();
    transfer();
  }
}

void kv_driver::cancel(const pending& work) {
  guard lock{mutex_};
  session_.cancel(work.id);
  settle(std::move(lock));
}

void kv_driver::on_done(pending& work, std::function<void()> callback) {
  guard lock{mutex_};
  if (!work.done)
    return work.callbacks.push_back(std::move(callback));
  lock.unlock();
  callback();
}

status kv_driver::release(lease_id lease) {
  guard lock{mutex_};
  auto released = session_.release(lease);
  settle(std::move(lock));
  return released;
}

std::uint64_t kv_driver::round_trips() {
  const guard lock{mutex_};
  return session_.links().round_trips();
}

std::optional<kv_connection> kv_driver::home() {
  const guard lock{mutex_};
  const auto found = connections_.find(session_.links().current_home());
  if (found == connections_.end())
    return std::nullopt;
  auto [address, node] = session_.links().peer_of(found->first);
  return kv_connection{std::move(address), found->second.transport_name, node};
}

void kv_driver::settle(guard lock) {
  std::vector<std::function<void()>> callbacks;
  const auto now = steady_clock::now();
  for (auto effects = session_.take_effects(now); !effects.empty();
       effects = session_.take_effects(now)) {
    for (auto& [link, target] : effects.connects) {
      const bool has_choice = target.holder != incarnation{} || target.addresses.size() > 1;
      connector_->post([this, link = link, target = std::move(target),
                        timeout = has_choice
                                      ? std::min(connect_timeout_, short_connect_timeout)
                                      : connect_timeout_] { connect(link, target, timeout); });
    }
    for (auto& [link, content] : effects.frames) {
      const auto call = content.call;
      const auto& over = connections_.at(link);
      const auto sent = over.path->send(over.channel, std::move(content));
      if (auto* session = session_.links().session(link); !sent && session != nullptr)
        session->on_refused(call, about(session_.links().name_of(link), sent.error()));
    }
    for (auto& order : effects.transfers)
      dispatch(std::move(order));
    for (const auto link : effects.closes)
      if (const auto ended = connections_.extract(link))
        connector_->post([path = ended.mapped().path] { path->stop(); });
    for (auto& [id, outcome, located] : effects.endings) {
      const auto work = std::move(pending_.extract(id).mapped());
      work->outcome = std::move(outcome);
      std::ranges::move(std::exchange(work->callbacks, {}), std::back_inserter(callbacks));
      work->done = true;
      work->needs_caller = true;
      work->changed.notify_all();
    }
  }
  // The timer is never put off, so a stream of short calls does not keep waking its thread.
  if (const auto due = session_.next_wakeup(); due < timer_due_) {
    timer_due_ = due;
    timer_changed_.notify_one();
  }
  if (closing_)
    state_changed_.notify_all();
  lock.unlock();
  for (const auto& callback : callbacks)
    callback();
}

void kv_driver::dispatch(kv::cluster_session::transfer_order order) {
  auto& work = *pending_.at(order.operation);
  const auto found = connections_.find(order.link);
  const auto over = found == connections_.end() ? connection{} : found->second;
  auto transfer = [self = shared_from_this(), over, order = std::move(order)] {
    self->copy(over, order);
  };
  // A caller that waits for one holder must not hold up its own call's other parts.
  if (!work.caller_copies || work.transfer || (over.path && !over.is_shared_memory()))
    return (over.path && !over.is_shared_memory() ? fetcher_ : copier_)->post(std::move(transfer));
  work.transfer = std::move(transfer);
  work.needs_caller = true;
  work.changed.notify_all();
}

void kv_driver::copy(const connection& over, const kv::cluster_session::transfer_order& order) {
  auto& request = *order.part.request;
  auto report = over.path ? run_transfer(*over.path, over.channel, request, order.part.deadline)
                          : run_local_copy(request, order.part.deadline);
  // A data connection can show that the node has gone before its channel does.
  if (const auto code = report.error().code;
      !report && (code == errc::unreachable || code == errc::io || code == errc::timeout ||
                  code == errc::unauthenticated))
    report = error{errc::peer_lost, report.error().message};
  guard lock{mutex_};
  if (auto* session = session_.links().session(order.link))
    session->on_transferred(order.part.operation, std::move(report), steady_clock::now());
  settle(std::move(lock));
}

void kv_driver::keep_time() {
  for (guard lock{mutex_}; !closing_;) {
    if (timer_due_ == never) {
      timer_changed_.wait(lock);
    } else if (const auto now = steady_clock::now(); now < timer_due_) {
      timer_changed_.wait_until(lock, time_point{timer_due_});
    } else {
      session_.links().advance(now);
      timer_due_ = never;
      settle(std::move(lock));
      lock = guard{mutex_};
    }
  }
}

} // namespace towpath
