#include <towpath/transports/tcp/transfer_queue.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/transfer_errors.hpp>

namespace towpath::tcp {
namespace {

// Half of the data connections that an inviter allows, since it hears late of those we drop.
constexpr unsigned max_running = 16;

} // namespace

void transfer_queue::add(event_loop& loop, job fresh) {
  std::unique_lock lock{mutex_};
  waiting_.push_back(std::move(fresh));
  const bool has_room = running_ < max_running;
  running_ += has_room ? 1 : 0;
  const bool needs_checks = !has_room && !std::exchange(checking_, true);
  lock.unlock();
  if (has_room)
    loop.spawn(run_jobs(shared_from_this(), loop));
  else if (needs_checks)
    loop.spawn(end_stopped_jobs(shared_from_this(), loop));
}

task<status> transfer_queue::run_jobs(std::shared_ptr<transfer_queue> self, event_loop& loop) {
  for (;;) {
    const auto next = self->take_next();
    if (!next)
      co_return status{};
    const waiter waits{&loop, next->stopped};
    auto report = co_await next->run(waits);
    next->done(std::move(report));
  }
}

task<status> transfer_queue::end_stopped_jobs(std::shared_ptr<transfer_queue> self,
                                              event_loop& loop) {
  const waiter waits{&loop};
  for (;;) {
    TOWPATH_CO_CHECK(co_await waits.sleep(waiter::stop_check_interval));
    const auto stopped = self->take_stopped();
    if (!stopped)
      co_return status{};
    for (const auto& each : *stopped)
      each.done(transfer_stopped());
  }
}

std::optional<transfer_queue::job> transfer_queue::take_next() {
  const std::lock_guard lock{mutex_};
  if (waiting_.empty()) {
    --running_;
    return std::nullopt;
  }
  auto next = std::move(waiting_.front());
  waiting_.pop_front();
  return next;
}

std::optional<std::list<transfer_queue::job>> transfer_queue::take_stopped() {
  const std::lock_guard lock{mutex_};
  checking_ = !waiting_.empty();
  if (!checking_)
    return std::nullopt;
  std::list<job> stopped;
  for (auto next = waiting_.begin(); next != waiting_.end();)
    if (const auto each = next++; each->stopped && each->stopped())
      stopped.splice(stopped.end(), waiting_, each);
  return stopped;
}

} // namespace towpath::tcp
