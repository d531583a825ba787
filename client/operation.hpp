#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <functional>
#include <memory>

namespace towpath {

namespace detail {

template <class T>
class operation_state {
public:
  virtual ~operation_state() = default;
  virtual result<T> wait() = 0;
  virtual bool wait_for(duration time) = 0;
  virtual bool done() const = 0;
  virtual void cancel() = 0;
  virtual void on_done(std::function<void()> callback) = 0;
};

} // namespace detail

/// A call in flight. It ends exactly once, by its deadline, and then never touches its tensors.
///
/// Destroying one that has not ended cancels it and waits, so tensors that outlive it are safe.
template <class T>
class [[nodiscard]] operation {
public:
  /// Internal.
  explicit operation(std::unique_ptr<detail::operation_state<T>> state)
      : state_(std::move(state)) {}

  /// Blocks until it has ended.
  result<T> wait() { return state_->wait(); }

  /// Internal. As `wait`, but gives up after about `time`. Returns whether it has ended.
  bool wait_for(duration time) { return state_->wait_for(time); }

  bool done() const { return state_->done(); }

  /// Asks it to end soon with `cancelled`. It may still succeed, so wait for the outcome.
  void cancel() { state_->cancel(); }

  /// Has `callback` run once it has ended: now, or later on any thread that works for the client.
  /// The callback must not throw, block, or destroy the client.
  void on_done(std::function<void()> callback) { state_->on_done(std::move(callback)); }

private:
  std::unique_ptr<detail::operation_state<T>> state_;
};

} // namespace towpath
