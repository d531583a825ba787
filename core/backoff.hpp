#pragma once

#include <towpath/core/time.hpp>

namespace towpath {

/// The waits between tries of something that keeps failing. Each is twice the last, up to a limit.
class backoff {
public:
  constexpr backoff(duration first, duration longest) : first_(first), longest_(longest) {}

  /// Counts a failure, and returns how long to wait after it.
  duration next() { return last_ = std::clamp(2 * last_, first_, longest_); }

  /// Counts a success.
  void reset() { last_ = {}; }

private:
  duration first_;
  duration longest_;
  duration last_{};
};

} // namespace towpath
