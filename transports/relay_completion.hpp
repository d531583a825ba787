#pragma once

#include <towpath/core/tensor_view.hpp>
#include <towpath/core/time.hpp>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

namespace towpath {

/// Tensors in a relay's pool, ours or a sender's. They are valid while any copy of this lives.
struct pooled_tensors {
  std::vector<tensor_view> views;
  std::shared_ptr<void> lease;
};

enum class relay_step {
  /// A put has its credit, and with `stage` its copy. Ending implies this too.
  admitted = 1,
  ended = 2,
};

/// The progress of one operation, which a relay reports and its caller waits for. Thread-safe.
class relay_completion {
public:
  virtual ~relay_completion() = default;

  void admit() { reach(relay_step::admitted, {}, {}); }

  /// Only the first call counts.
  void end(status outcome, pooled_tensors tensors = {}) {
    reach(relay_step::ended, std::move(outcome), std::move(tensors));
  }

  /// A put that nobody waits for may learn of its end up to 10 ms late. `relay_operation::wait_for`
  /// with no time looks at once.
  bool reached(relay_step step) const { return step_ >= static_cast<int>(step); }

  /// False if `deadline` came first.
  bool wait_until(relay_step step, time_point deadline);

  /// Runs `callback` now, or later on any thread. It must not throw or block.
  void when(relay_step step, std::function<void()> callback);

  /// Success until it has ended otherwise.
  status outcome() const;

  pooled_tensors take_tensors();

private:
  /// Called when somebody is about to sleep until the end, or has a callback for it.
  virtual void on_awaited() {}

  void reach(relay_step step, status outcome, pooled_tensors tensors);

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> step_{0};
  status outcome_;
  pooled_tensors tensors_;
  std::vector<std::pair<relay_step, std::function<void()>>> callbacks_;
};

} // namespace towpath
