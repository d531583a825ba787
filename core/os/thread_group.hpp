#pragma once

#include <towpath/core/os/thread.hpp>

#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>

namespace towpath {

/// Threads that come and go by themselves, and that can all be waited for.
class thread_group {
public:
  thread_group() = default;
  thread_group(const thread_group&) = delete;
  thread_group& operator=(const thread_group&) = delete;
  ~thread_group() { join(); }

  template <class Body>
  void start(const char* name, Body body) {
    const std::lock_guard lock{mutex_};
    // It joins the group only once it has started, since that can throw.
    std::list<std::thread> fresh(1);
    const auto self = fresh.begin();
    *self = start_thread(name, [this, self, body = std::optional{std::move(body)}]() mutable {
      (*body)();
      body.reset();
      std::unique_lock leaving{mutex_};
      // Each joins the one that ended before it, so at most one is ever left to join.
      auto earlier = std::exchange(last_ended_, std::move(*self));
      running_.erase(self);
      changed_.notify_all();
      leaving.unlock();
      finish_thread(earlier);
    });
    running_.splice(running_.end(), fresh);
  }

  /// Not for the group's own threads.
  void join() {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [this] { return running_.empty(); });
    auto last = std::move(last_ended_);
    lock.unlock();
    finish_thread(last);
  }

private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::thread> running_;
  std::thread last_ended_;
};

} // namespace towpath
