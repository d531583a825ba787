#include <towpath/transports/relay_completion.hpp>

namespace towpath {

bool relay_completion::wait_until(relay_step step, time_point deadline) {
  if (step == relay_step::ended && !reached(step))
    on_awaited();
  std::unique_lock lock{mutex_};
  const auto there = [&] { return reached(step); };
  if (deadline != never)
    return changed_.wait_until(lock, deadline, there);
  changed_.wait(lock, there);
  return true;
}

void relay_completion::when(relay_step step, std::function<void()> callback) {
  if (step == relay_step::ended && !reached(step))
    on_awaited();
  if (const std::lock_guard lock{mutex_}; !reached(step))
    return callbacks_.push_back({step, std::move(callback)});
  callback();
}

status relay_completion::outcome() const {
  const std::lock_guard lock{mutex_};
  return outcome_;
}

pooled_tensors relay_completion::take_tensors() {
  const std::lock_guard lock{mutex_};
  return std::exchange(tensors_, {});
}

void relay_completion::reach(relay_step step, status outcome, pooled_tensors tensors) {
  std::unique_lock lock{mutex_};
  if (reached(step))
    return;
  outcome_ = std::move(outcome);
  tensors_ = std::move(tensors);
  step_ = static_cast<int>(step);
  auto due = std::exchange(callbacks_, {});
  for (auto& each : due)
    if (each.first > step)
      callbacks_.push_back(std::exchange(each, {}));
  lock.unlock();
  changed_.notify_all();
  for (auto& [awaited, callback] : due)
    if (callback)
      std::exchange(callback, nullptr)();
}

} // namespace towpath
