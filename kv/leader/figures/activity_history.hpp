#pragma once

#include <towpath/messages/cache_stats.hpp>

#include <deque>

namespace towpath::kv {

/// What the node has done in each step of the last half hour. It has no timer: the first event
/// after a step closes it, so an idle node sleeps on.
class activity_history {
public:
  bool has_step_ended(time_point now) const { return now >= step_end_; }

  /// `total` is what has happened since the start, until just before the event at `now`.
  void close_steps(const activity& total, time_point now);

  /// The oldest first, and the one under way last.
  std::vector<activity> steps(const activity& total, time_point now) const;

private:
  std::deque<activity> steps_;
  activity closed_;
  time_point step_end_ = time_point::min();
};

} // namespace towpath::kv
