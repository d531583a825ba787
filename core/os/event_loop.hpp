#pragma once

#include <towpath/core/os/poller.hpp>
#include <towpath/core/os/task.hpp>

#include <deque>
#include <mutex>
#include <set>
#include <unordered_map>

namespace towpath {

/// Runs coroutines that wait for descriptors and deadlines. It has no thread of its own: its owner
/// calls `turn` on one thread, or on several that then share the coroutines. Thread-safe, and its
/// lock is never held while a coroutine runs.
class event_loop {
public:
  enum class wake_reason { ready, deadline, failure };

  /// What a coroutine awaits. `failure` means that the loop has stopped, or that the kernel has no
  /// room for another watch.
  class suspension : public std::suspend_always {
  public:
    suspension(event_loop& loop, int descriptor, poller::interest wanted, time_point deadline)
        : loop_(&loop), descriptor_(descriptor), wanted_(wanted), deadline_(deadline) {}

    bool await_suspend(std::coroutine_handle<> waiting) { return loop_->park(*this, waiting); }
    wake_reason await_resume() const { return reason_; }

  private:
    friend event_loop;

    event_loop* loop_;
    int descriptor_;
    poller::interest wanted_;
    time_point deadline_;
    std::coroutine_handle<> waiting_;
    wake_reason reason_ = wake_reason::failure;
  };

  explicit event_loop(poller events) : poller_(std::move(events)) {}
  event_loop(const event_loop&) = delete;
  event_loop& operator=(const event_loop&) = delete;
  ~event_loop() { drain(); }

  /// The owner may watch descriptors itself, under keys below 2^63.
  poller& events() { return poller_; }

  /// Has a later `turn` start `work`, whose outcome is dropped. A loop that has stopped runs it at
  /// once.
  void spawn(task<status> work);

  /// Waits until something is ready or `deadline`, and runs at most one coroutine until it next
  /// suspends. Returns the owner's keys that are ready.
  std::vector<std::uint64_t> turn(time_point deadline = never);

  /// Only one coroutine at a time may wait for a descriptor.
  suspension ready(int descriptor, poller::interest wanted, time_point deadline) {
    return {*this, descriptor, wanted, deadline};
  }

  suspension sleep_until(time_point deadline) { return ready(-1, {}, deadline); }

  /// Whether the running coroutine has had its share of time, and others may be waiting for its
  /// thread. It should then await `yield`.
  bool should_yield();
  suspension yield() { return sleep_until({}); }

  /// Makes every `turn` return, and every wait from now on fail.
  void stop();
  bool has_stopped() const { return stopped_; }

  /// Stops, and runs all coroutines to their end on this thread. No other may be in `turn`.
  void drain();

private:
  bool park(suspension& sleeper, std::coroutine_handle<> waiting);
  void wake(std::uint64_t key, wake_reason reason);

  poller poller_;
  std::atomic<bool> stopped_{false};
  std::mutex mutex_;
  std::uint64_t last_wait_ = 0;
  std::unordered_map<std::uint64_t, suspension*> waiting_;
  std::set<std::pair<time_point, std::uint64_t>> deadlines_;
  std::deque<std::coroutine_handle<>> runnable_;
  unsigned idle_threads_ = 0;
};

} // namespace towpath
