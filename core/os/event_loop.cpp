#include <towpath/core/os/event_loop.hpp>

namespace towpath {
namespace {

// Marks the keys of coroutines' waits. Each wait has a new key, so a late event finds nobody.
constexpr std::uint64_t wait_bit = std::uint64_t{1} << 63U;

constexpr auto time_slice = std::chrono::milliseconds{1};

thread_local time_point slice_began;

} // namespace

void event_loop::spawn(task<status> work) {
  const auto coroutine = std::move(work).detach();
  std::unique_lock lock{mutex_};
  const bool too_late = stopped_;
  const bool somebody_sleeps = idle_threads_ != 0;
  if (!too_late)
    runnable_.push_back(coroutine);
  lock.unlock();
  if (too_late)
    coroutine.resume();
  else if (somebody_sleeps)
    poller_.interrupt();
}

std::vector<std::uint64_t> event_loop::turn(time_point deadline) {
  std::unique_lock lock{mutex_};
  if (!deadlines_.empty())
    deadline = std::min(deadline, deadlines_.begin()->first);
  if (!runnable_.empty() || stopped_)
    deadline = {};
  ++idle_threads_;
  lock.unlock();
  auto keys = poller_.wait(deadline);
  const auto now = steady_clock::now();
  lock.lock();
  --idle_threads_;
  for (const auto key : keys)
    if (key >= wait_bit)
      wake(key, wake_reason::ready);
  std::erase_if(keys, [](std::uint64_t key) { return key >= wait_bit; });
  while (!deadlines_.empty() && deadlines_.begin()->first <= now)
    wake(deadlines_.begin()->second, wake_reason::deadline);
  std::coroutine_handle<> next;
  if (!runnable_.empty()) {
    next = runnable_.front();
    runnable_.pop_front();
  }
  // An interrupt wakes one thread, so each passes it on while there is a reason to.
  const bool needs_another = idle_threads_ != 0 && (!runnable_.empty() || stopped_);
  lock.unlock();
  if (needs_another)
    poller_.interrupt();
  slice_began = now;
  if (next)
    next.resume();
  return keys;
}

bool event_loop::should_yield() {
  const auto now = steady_clock::now();
  if (now - slice_began < time_slice)
    return false;
  slice_began = now;
  // An idle thread takes whatever becomes ready, but may not have heard of the next deadline.
  const std::lock_guard lock{mutex_};
  return idle_threads_ == 0 || stopped_ ||
         (!deadlines_.empty() && deadlines_.begin()->first <= now);
}

void event_loop::stop() {
  {
    const std::lock_guard lock{mutex_};
    stopped_ = true;
  }
  poller_.interrupt();
}

void event_loop::drain() {
  std::unique_lock lock{mutex_};
  stopped_ = true;
  while (!waiting_.empty())
    wake(waiting_.begin()->first, wake_reason::failure);
  const auto last = std::exchange(runnable_, {});
  lock.unlock();
  for (const auto coroutine : last)
    coroutine.resume();
}

bool event_loop::park(suspension& sleeper, std::coroutine_handle<> waiting) {
  // The watch is set under the lock, or a deadline could end the coroutine and close the
  // descriptor.
  const std::lock_guard lock{mutex_};
  const auto key = ++last_wait_ | wait_bit;
  if (stopped_ ||
      (sleeper.descriptor_ >= 0 && !poller_.watch_once(sleeper.descriptor_, key, sleeper.wanted_)))
    return false;
  sleeper.waiting_ = waiting;
  waiting_.emplace(key, &sleeper);
  if (sleeper.deadline_ != never)
    deadlines_.emplace(sleeper.deadline_, key);
  return true;
}

void event_loop::wake(std::uint64_t key, wake_reason reason) {
  const auto found = waiting_.extract(key);
  if (found.empty())
    return;
  auto& sleeper = *found.mapped();
  deadlines_.erase({sleeper.deadline_, key});
  sleeper.reason_ = reason;
  runnable_.push_back(sleeper.waiting_);
}

} // namespace towpath
