#pragma once

#include <functional>
#include <memory>

namespace towpath {

/// Runs work that would block an actor. The simulator has its own.
class executor {
public:
  virtual ~executor() = default;

  /// Runs `job` once, later.
  virtual void post(std::function<void()> job) = 0;
};

/// An executor that starts threads as it needs them, up to `threads`, and begins jobs in order.
/// Destroying it waits for the jobs that were posted.
std::shared_ptr<executor> make_thread_executor(unsigned threads = 1);

} // namespace towpath
