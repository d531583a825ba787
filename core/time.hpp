#pragma once

#include <algorithm>
#include <chrono>

namespace towpath {

using steady_clock = std::chrono::steady_clock;
using time_point = steady_clock::time_point;
using duration = steady_clock::duration;

/// For what outlives a process.
using wall_time = std::chrono::sys_time<std::chrono::milliseconds>;

inline constexpr time_point never = time_point::max();

/// How long an operation may take unless its caller says otherwise.
inline constexpr duration default_timeout = std::chrono::seconds{30};

/// `now + timeout`. A timeout beyond a year counts as a year, so that nothing overflows.
constexpr time_point deadline_after(time_point now, duration timeout) {
  return now + std::clamp<duration>(timeout, duration::zero(), std::chrono::hours{24 * 365});
}

} // namespace towpath
