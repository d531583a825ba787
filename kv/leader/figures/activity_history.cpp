#include <towpath/kv/leader/figures/activity_history.hpp>

#include <utility>

namespace towpath::kv {
namespace {

constexpr std::int64_t max_steps = 180;

activity operator-(const activity& later, const activity& earlier) {
  return {later.asked_blocks - earlier.asked_blocks, later.missed_blocks - earlier.missed_blocks,
          later.evicted_blocks - earlier.evicted_blocks, later.loaded_bytes - earlier.loaded_bytes,
          later.stored_bytes - earlier.stored_bytes};
}

} // namespace

void activity_history::close_steps(const activity& total, time_point now) {
  if (step_end_ == time_point::min())
    step_end_ = now + activity::step;
  if (now < step_end_)
    return;
  const auto idle_steps = (now - step_end_) / activity::step;
  steps_.push_back(total - std::exchange(closed_, total));
  steps_.insert(steps_.end(), std::min(idle_steps, max_steps), {});
  step_end_ += (idle_steps + 1) * activity::step;
  while (std::ssize(steps_) >= max_steps)
    steps_.pop_front();
}

std::vector<activity> activity_history::steps(const activity& total, time_point now) const {
  auto copy = *this;
  copy.close_steps(total, now);
  std::vector all(copy.steps_.begin(), copy.steps_.end());
  all.push_back(total - copy.closed_);
  return all;
}

} // namespace towpath::kv
