#pragma once

#include <towpath/core/os/thread.hpp>
#include <towpath/core/time.hpp>

#include <condition_variable>
#include <functional>
#include <mutex>

namespace towpath {

/// Keeps time for a state class that no actor drives. Thread-safe.
class timer_thread {
public:
  timer_thread() = default;
  timer_thread(const timer_thread&) = delete;
  timer_thread& operator=(const timer_thread&) = delete;
  ~timer_thread() { stop(); }

  /// `tick` runs with no lock held, and asks for its next turn with `wake_by`. Throws like
  /// `start_thread`.
  void start(const char* name, std::function<void()> tick) {
    thread_ = start_thread(name, [this, tick = std::move(tick)] {
      while (wait())
        tick();
    });
  }

  /// Has a tick run at `when` or earlier. It never puts one off, so a stream of short calls does
  /// not keep waking the thread.
  void wake_by(time_point when) {
    const std::lock_guard lock{mutex_};
    if (when < due_) {
      due_ = when;
      changed_.notify_one();
    }
  }

  /// Waits for a tick that is running, so it is not for the timer's own thread.
  void stop() {
    std::unique_lock lock{mutex_};
    stopping_ = true;
    changed_.notify_one();
    lock.unlock();
    finish_thread(thread_);
  }

private:
  bool wait() {
    std::unique_lock lock{mutex_};
    while (!stopping_ && steady_clock::now() < due_)
      if (due_ == never)
        changed_.wait(lock);
      else
        changed_.wait_until(lock, time_point{due_});
    due_ = never;
    return !stopping_;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  time_point due_ = never;
  bool stopping_ = false;
  std::thread thread_;
};

} // namespace towpath
