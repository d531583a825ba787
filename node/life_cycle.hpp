#pragma once

#include <towpath/core/time.hpp>

#include <condition_variable>
#include <mutex>
#include <string_view>

namespace towpath {

/// How far a node has got, for its threads and actors alike. It only moves on.
class life_cycle {
public:
  enum class stage {
    /// It has yet to hear of the purges that it missed.
    joining,
    /// It serves, but lacks some of the experts that it is due to have.
    loading,
    ready,
    draining,
    /// Other hosts have its experts.
    handed_over,
    stopping,
  };

  void reach(stage next) {
    const std::lock_guard lock{mutex_};
    current_ = std::max(current_, next);
    changed_.notify_all();
  }

  stage current() const {
    const std::lock_guard lock{mutex_};
    return current_;
  }

  std::string_view name() const {
    const auto at = current();
    return at < stage::ready ? "starting" : at == stage::ready ? "ready" : "draining";
  }

  /// False if `timeout` passed first.
  bool wait_for(stage wanted, duration timeout) {
    std::unique_lock lock{mutex_};
    return changed_.wait_until(lock, deadline_after(steady_clock::now(), timeout),
                               [&] { return current_ >= wanted; });
  }

private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  stage current_ = stage::joining;
};

} // namespace towpath
