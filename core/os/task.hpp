#pragma once

#include <towpath/core/guarded.hpp>

#include <atomic>
#include <coroutine>
#include <optional>
#include <utility>

namespace towpath {

/// A coroutine that returns a value, usually a `status` or a `result`, which an exception then
/// becomes too. It starts when it is awaited, run or spawned, so whatever its parameters refer to
/// must live until it has ended.
///
/// GCC 12 destroys some temporaries of a `co_await` expression twice. Give lambdas and aggregates a
/// name before passing them to a task that is awaited.
template <class T>
class [[nodiscard]] task {
public:
  class promise_type {
  public:
    task get_return_object() { return task{handle::from_promise(*this)}; }
    std::suspend_always initial_suspend() noexcept { return {}; }
    auto final_suspend() noexcept { return ending{}; }
    void return_value(T value) { value_.emplace(std::move(value)); }

    void unhandled_exception() {
      if constexpr (std::is_constructible_v<T, error>)
        value_.emplace(current_error());
      else
        throw;
    }

  private:
    friend task;

    std::optional<T> value_;
    std::coroutine_handle<> caller_;
    bool detached_ = false;
    /// Set when the task ends, and when its caller suspends. Whichever comes second continues the
    /// caller. Handing over by tail call instead would overflow the stack of an unoptimised build.
    std::atomic<bool> other_is_done_{false};
  };

  task(task&& other) noexcept : self_(std::exchange(other.self_, {})) {}
  task& operator=(task&&) = delete;

  ~task() {
    if (self_)
      self_.destroy();
  }

  /// Runs a task that never suspends, such as one whose `waiter` has no event loop.
  T run() && {
    self_.resume();
    return await_resume();
  }

  /// For `event_loop::spawn`. The coroutine then frees itself when it ends.
  std::coroutine_handle<> detach() && {
    self_.promise().detached_ = true;
    return std::exchange(self_, {});
  }

  bool await_ready() const noexcept { return false; }

  bool await_suspend(std::coroutine_handle<> caller) {
    auto& promise = self_.promise();
    promise.caller_ = caller;
    self_.resume();
    return !promise.other_is_done_.exchange(true);
  }

  T await_resume() { return std::move(*self_.promise().value_); }

private:
  using handle = std::coroutine_handle<promise_type>;

  struct ending : std::suspend_always {
    void await_suspend(handle self) const noexcept {
      auto& promise = self.promise();
      if (promise.detached_)
        self.destroy();
      else if (promise.other_is_done_.exchange(true))
        promise.caller_.resume();
    }
  };

  explicit task(handle self) : self_(self) {}

  handle self_;
};

} // namespace towpath

/// `TOWPATH_CHECK` and `TOWPATH_TRY` for coroutines.
#define TOWPATH_CO_CHECK(...)                                                                      \
  do {                                                                                             \
    const auto checked_outcome = (__VA_ARGS__);                                                    \
    if (!checked_outcome)                                                                          \
      co_return checked_outcome.error();                                                           \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses)
#define TOWPATH_CO_TRY(name, ...)                                                                  \
  auto name##_result = (__VA_ARGS__);                                                              \
  if (!name##_result)                                                                              \
    co_return name##_result.error();                                                               \
  auto& name = *name##_result
// NOLINTEND(bugprone-macro-parentheses)
