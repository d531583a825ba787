#pragma once

#include <towpath/core/os/event_loop.hpp>

#include <functional>

namespace towpath {

/// How a coroutine waits for a socket. With a loop it suspends. With none it blocks its thread, so
/// the same code serves a caller that does its own I/O through `task::run`.
struct waiter {
  /// How often `stopped` is asked during a wait.
  static constexpr duration stop_check_interval = std::chrono::milliseconds{10};

  event_loop* loop = nullptr;
  /// May be empty.
  std::function<bool()> stopped;
  time_point deadline = never;

  /// Fails with `cancelled` or `timeout` once there is no point in going on.
  status check() const;

  /// Also returns when the socket has been shut or has failed.
  task<status> until_ready(int socket, bool for_writing) const;

  /// These two need a loop. Work that could go on for long without waiting awaits `yield` whenever
  /// `should_yield`.
  task<status> sleep(duration time) const;
  task<status> yield() const { return sleep({}); }
  bool should_yield() const { return loop != nullptr && loop->should_yield(); }
};

} // namespace towpath
