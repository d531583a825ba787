#pragma once

#include <towpath/core/result.hpp>

#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace towpath {

/// Helper threads that share loops with their callers. A caller always works too, so a busy pool
/// slows nobody below the speed of one thread.
class thread_pool {
public:
  /// The pool for copies, started on first use. A forked child gets one of its own.
  static thread_pool& shared();

  /// `threads` counts the caller. It does with fewer if the system has no more.
  explicit thread_pool(unsigned threads);
  thread_pool(const thread_pool&) = delete;
  thread_pool& operator=(const thread_pool&) = delete;
  ~thread_pool();

  unsigned threads() const { return static_cast<unsigned>(helpers_.size()) + 1; }

  /// Calls `task` for every index below `count` on at most `threads` threads, and returns when all
  /// calls have. An exception from `task` ends the loop, and is thrown again here.
  void for_each(std::size_t count, unsigned threads, const std::function<void(std::size_t)>& task);

  /// The same on all threads, until a task fails. Returns the first failure.
  status try_each(std::size_t count, const std::function<status(std::size_t)>& task);

private:
  struct loop;

  void help();

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable helper_left_;
  std::vector<loop*> open_loops_;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

/// As `thread_pool::shared().for_each`, but starts no pool for work that one thread will do.
void parallel_for(std::size_t count, unsigned threads,
                  const std::function<void(std::size_t)>& task);

} // namespace towpath
