#include <towpath/kv/client/kv_driver.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/units.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath {
namespace {

// Transfers share the copy pool, so a second thread only keeps small ones from waiting for large.
constexpr unsigned copy_threads = 2;
constexpr unsigned fetch_threads = 16;

/// Whether a copy takes only milliseconds, so that it cannot keep a waiter long past its time.
bool is_short(const transfer_request& request) {
  return !request.gpu && !request.local_work &&
         request.pages.size() * request.layout->record_bytes <= 32 * mib;
}

} // namespace

class kv_driver::attempt_events final : public link_events {
public:
  attempt_events(std::shared_ptr<kv_driver> driver, kv::link_id link, std::uint64_t attempt)
      : driver_(std::move(driver)), link_(link), attempt_(attempt) {}

  void on_ticket() override {
    report([this](kv::link_table& links, time_point now) { links.on_ticket(link_, now); });
  }

  void on_opened(const std::shared_ptr<transport>& path, channel_id channel) override {
    report([&](kv::link_table& links, time_point now) {
      auto& opened = driver_->connections_.at(link_);
      opened.path = path;
      opened.channel = channel;
      links.on_opened(link_, now);
    });
  }

  void on_frame(frame content) override {
    report([&](kv::link_table& links, time_point now) { links.on_frame(link_, content, now); });
  }

  void on_closed(const error& reason) override {
    report([&](kv::link_table& links, time_point now) { links.on_closed(link_, reason, now); });
  }

private:
  template <class Event>
  void report(Event event) {
    guard lock{driver_->mutex_};
    if (!driver_->session_.links().is_current(link_, attempt_))
      return;
    event(driver_->session_.links(), driver_->clock_());
    driver_->settle(std::move(lock));
  }

  std::shared_ptr<kv_driver> driver_;
  kv::link_id link_;
  std::uint64_t attempt_;
};

kv_driver::kv_driver(kv_client_settings settings, std::function<void(time_point)> wake_by)
    : clock_(settings.world.clock), wake_by_(std::move(wake_by)),
      dialer_(std::make_shared<dialer>(settings.world, control::service::kv)),
      session_(settings.geometry,
               {std::move(settings.addresses), settings.world.transports, settings.world.required,
                settings.connect_timeout},
               random_token(4) + '-'),
      copier_(settings.world.make_executor(copy_threads)),
      fetcher_(settings.world.make_executor(fetch_threads)) {}

void kv_driver::connect() {
  guard lock{mutex_};
  session_.links().home(clock_());
  settle(std::move(lock));
}

status kv_driver::wait_until_connected() {
  guard lock{mutex_};
  const auto& outcome = session_.links().first_outcome();
  is_awaited_ = true;
  state_changed_.wait(lock, [&outcome] { return outcome.has_value(); });
  is_awaited_ = false;
  return outcome.value_or(status{});
}

void kv_driver::advance() {
  guard lock{mutex_};
  session_.links().advance(clock_());
  timer_due_ = never;
  settle(std::move(lock));
}

void kv_driver::shut(const error& reason) {
  guard lock{mutex_};
  session_.links().shut(reason);
  settle(std::move(lock));
}

void kv_driver::close() {
  shut(fail(errc::cancelled, "the cache was closed"));
  guard lock{mutex_};
  is_awaited_ = true;
  state_changed_.wait(lock, [this] { return pending_.empty(); });
  std::array executors{std::move(copier_), std::move(fetcher_)};
  lock.unlock();
  executors = {};
  dialer_->stop();
}

std::shared_ptr<kv_driver::pending> kv_driver::submit(kv_call call, bool caller_copies) {
  auto work = std::make_shared<pending>();
  work->caller_copies = caller_copies;
  guard lock{mutex_};
  work->id = session_.submit(std::move(call), clock_());
  pending_.emplace(work->id, work);
  settle(std::move(lock));
  return work;
}

bool kv_driver::wait(pending& work, time_point until) {
  const auto needs_caller = [&work] { return work.needs_caller.load(); };
  while (!work.done) {
    guard lock{mutex_};
    ++work.waiters;
    if (!needs_caller() && !connections_.empty() && connections_.begin()->second.path) {
      const auto path = connections_.begin()->second.path;
      lock.unlock();
      path->poll_briefly(needs_caller);
      lock.lock();
    }
    if (until == never)
      work.changed.wait(lock, needs_caller);
    else
      work.changed.wait_until(lock, until, needs_caller);
    --work.waiters;
    if (work.done)
      break;
    take_transfer(work, std::move(lock));
    if (until != never && steady_clock::now() >= until)
      break;
  }
  return work.done;
}

void kv_driver::take_transfer(pending& work, guard lock) {
  work.needs_caller = work.done.load();
  const auto transfer = std::exchange(work.transfer, nullptr);
  lock.unlock();
  if (transfer)
    transfer();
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

bool kv_driver::holds(lease_id lease) {
  const guard lock{mutex_};
  return session_.holds(lease);
}

std::uint64_t kv_driver::round_trips() {
  const guard lock{mutex_};
  return session_.links().round_trips();
}

std::optional<kv_connection> kv_driver::home() {
  const guard lock{mutex_};
  const auto found = connections_.find(session_.links().current_home());
  if (found == connections_.end() || !found->second.path)
    return std::nullopt;
  auto [address, node] = session_.links().peer_of(found->first);
  return kv_connection{std::move(address), found->second.transport_name, node};
}

void kv_driver::settle(guard lock) {
  std::vector<std::function<void()>> callbacks;
  const auto now = clock_();
  for (auto effects = session_.take_effects(now); !effects.empty();
       effects = session_.take_effects(now)) {
    for (const auto& [link, attempt, holder] : effects.dials) {
      auto events = std::make_shared<attempt_events>(shared_from_this(), link, attempt.number);
      dialer_->hang_up(connections_[link].dial);
      connections_[link] = {.dial = dialer_->dial(attempt, std::move(events), holder),
                            .transport_name = attempt.transport};
    }
    for (auto& [link, content] : effects.frames) {
      const auto call = content.call;
      const auto& over = connections_.at(link);
      const auto sent = over.path->send(over.channel, std::move(content));
      if (auto* session = session_.links().session(link); !sent && session != nullptr)
        session->on_refused(call, about(session_.links().name_of(link), sent.error()));
    }
    for (const auto& order : effects.transfers)
      if (auto start = dispatch(order))
        callbacks.push_back(std::move(start));
    for (const auto link : effects.closes)
      if (const auto ended = connections_.extract(link))
        dialer_->hang_up(ended.mapped().dial);
    for (auto& ended : effects.endings) {
      const auto work = std::move(pending_.extract(ended.operation).mapped());
      work->outcome = std::move(ended.outcome);
      std::ranges::move(std::exchange(work->callbacks, {}), std::back_inserter(callbacks));
      work->done = true;
      work->needs_caller = true;
      work->changed.notify_all();
    }
  }
  if (const auto due = session_.next_wakeup(); due < timer_due_)
    wake_by_(timer_due_ = due);
  if (is_awaited_)
    state_changed_.notify_all();
  lock.unlock();
  for (const auto& callback : callbacks)
    callback();
}

std::function<void()> kv_driver::dispatch(const kv::cluster_session::transfer_order& order) {
  const auto& work = pending_.at(order.operation);
  const auto found = connections_.find(order.link);
  const auto over = found == connections_.end() ? connection{} : found->second;
  const auto request = order.part.request;
  const auto done = [self = shared_from_this(), link = order.link,
                     part = order.part.operation](result<transfer_report> report) {
    self->on_transferred(link, part, std::move(report));
  };
  // A caller's own copy watches the clock itself, since no timer need have a core then.
  const auto deadline = work->caller_copies ? order.part.deadline : never;
  if (over.path && !over.is_shared_memory())
    return [over, request, done, deadline, blocking = fetcher_] {
      post_transfer(over.path, over.channel, request, *blocking, done, deadline);
    };
  auto copy = [over, request, done, deadline] {
    done(over.path ? run_transfer(*over.path, over.channel, *request, deadline)
                   : run_local_copy(*request, deadline));
  };
  // A caller that waits for one holder must not hold up its own call's other parts.
  if (work->transfer || !(work->caller_copies || is_short(*request))) {
    copier_->post(std::move(copy));
    return nullptr;
  }
  work->transfer = std::move(copy);
  work->needs_caller = true;
  work->changed.notify_all();
  if (!work->caller_copies && work->waiters == 0)
    copier_->post([self = shared_from_this(), work] { take_transfer(*work, guard{self->mutex_}); });
  return nullptr;
}

void kv_driver::on_transferred(kv::link_id link, kv::operation_id part,
                               result<transfer_report> report) {
  // A data connection can show that the node has gone before its channel does.
  if (const auto code = report.error().code;
      !report && (code == errc::unreachable || code == errc::io || code == errc::timeout ||
                  code == errc::unauthenticated))
    report = error{errc::peer_lost, report.error().message};
  guard lock{mutex_};
  if (auto* session = session_.links().session(link))
    session->on_transferred(part, std::move(report), clock_());
  settle(std::move(lock));
}

} // namespace towpath
