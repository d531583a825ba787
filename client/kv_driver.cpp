#include <towpath/client/kv_driver.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/thread.hpp>

namespace towpath {

kv_driver::kv_driver(kv::block_geometry geometry, std::shared_ptr<transport> path, std::string node)
    : path_(std::move(path)), node_(std::move(node)), session_(std::move(geometry)) {}

status kv_driver::open(const channel_ticket& ticket, time_point deadline) {
  path_->start(shared_from_this());
  timer_ = start_thread("towpath-timer", [this] { keep_time(); });
  TOWPATH_CHECK(path_->dial(ticket));
  guard lock{mutex_};
  if (!state_changed_.wait_until(lock, deadline, [this] { return opened_.has_value(); }))
    return fail(errc::timeout, "it did not open a channel in time");
  return *opened_;
}

void kv_driver::close() {
  guard lock{mutex_};
  closing_ = true;
  session_.on_lost(fail(errc::cancelled, "the cache was closed"));
  settle(std::move(lock));
  lock = guard{mutex_};
  state_changed_.wait(lock, [this] { return pending_.empty(); });
  auto copier = std::move(copier_);
  lock.unlock();
  copier = nullptr;
  timer_changed_.notify_all();
  finish_thread(timer_);
  path_->stop();
}

std::shared_ptr<kv_driver::pending> kv_driver::submit(const kv_call& call, bool caller_copies) {
  auto work = std::make_shared<pending>();
  work->caller_copies = caller_copies;
  guard lock{mutex_};
  work->id = session_.submit(call, steady_clock::now());
  pending_.emplace(work->id, work);
  settle(std::move(lock));
  return work;
}

void kv_driver::wait(pending& work) {
  const auto needs_caller = [&work] { return work.needs_caller.load(); };
  while (!work.done) {
    if (!needs_caller())
      path_->poll_briefly(needs_caller);
    guard lock{mutex_};
    work.changed.wait(lock, needs_caller);
    if (work.done)
      return;
    work.needs_caller = false;
    const auto order = *std::exchange(work.transfer, std::nullopt);
    lock.unlock();
    copy(order);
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
  return session_.round_trips();
}

void kv_driver::on_opened(channel_id channel) {
  const guard lock{mutex_};
  channel_ = channel;
  opened_ = status{};
  state_changed_.notify_all();
}

void kv_driver::on_frame(channel_id, frame content) {
  guard lock{mutex_};
  session_.on_frame(content, steady_clock::now());
  settle(std::move(lock));
}

void kv_driver::on_closed(channel_id, const error& reason) {
  guard lock{mutex_};
  if (!opened_)
    opened_ = reason;
  state_changed_.notify_all();
  session_.on_lost(fail(errc::peer_lost, "lost {}: {}", node_, reason.message));
  settle(std::move(lock));
}

void kv_driver::settle(guard lock) {
  std::vector<std::function<void()>> callbacks;
  for (auto effects = session_.take_effects(); !effects.empty();
       effects = session_.take_effects()) {
    for (auto& content : effects.frames) {
      const auto call = content.call;
      if (const auto sent = path_->send(channel_, std::move(content)); !sent)
        session_.on_refused(call, about(node_, sent.error()));
    }
    for (auto& order : effects.transfers)
      dispatch(std::move(order));
    for (auto& [id, outcome] : effects.endings) {
      const auto work = std::move(pending_.extract(id).mapped());
      if (!outcome && outcome.error().code == errc::peer_lost &&
          outcome.error().message.find(node_) == std::string::npos)
        outcome = about(node_, outcome.error());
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

void kv_driver::dispatch(kv::client_session::transfer_order order) {
  auto& work = *pending_.at(order.operation);
  if (!work.caller_copies)
    return copier_->post(
        [self = shared_from_this(), order = std::move(order)] { self->copy(order); });
  work.transfer = std::move(order);
  work.needs_caller = true;
  work.changed.notify_all();
}

void kv_driver::copy(const kv::client_session::transfer_order& order) {
  auto report = run_transfer(*path_, channel_, *order.request, order.deadline);
  guard lock{mutex_};
  session_.on_transferred(order.operation, std::move(report), steady_clock::now());
  settle(std::move(lock));
}

void kv_driver::keep_time() {
  for (guard lock{mutex_}; !closing_;) {
    if (timer_due_ == never) {
      timer_changed_.wait(lock);
    } else if (const auto now = steady_clock::now(); now < timer_due_) {
      timer_changed_.wait_until(lock, time_point{timer_due_});
    } else {
      session_.advance(now);
      timer_due_ = session_.next_wakeup();
      settle(std::move(lock));
      lock = guard{mutex_};
    }
  }
}

} // namespace towpath
