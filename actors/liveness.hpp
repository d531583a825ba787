#pragma once

#include <towpath/core/time.hpp>

#include <cstdint>
#include <map>
#include <vector>

namespace towpath {

/// Someone who holds leases: an actor, or the peer of a channel.
enum class holder_id : std::uint64_t {};

/// Finds the holders that have hung. It counts missed checks instead of elapsed time, so a pause
/// of its own process is one missed check and does not condemn everybody.
class liveness {
public:
  /// A silent holder is reported after between 1 and 1.25 times `timeout`.
  explicit liveness(duration timeout) : interval_(timeout / checks_per_timeout) {}

  /// How often a holder should show that it is alive.
  duration heartbeat_interval() const { return interval_; }

  /// Starts to watch `holder`, unless it is watched already.
  void watch(holder_id holder, time_point now);

  void heard_from(holder_id holder);

  void forget(holder_id holder) { missed_checks_.erase(holder); }

  /// Returns the holders that have just become hung, and forgets them.
  std::vector<holder_id> advance(time_point now);

  /// When to call `advance`. `never` while nobody is watched.
  time_point next_check() const { return missed_checks_.empty() ? never : next_check_; }

private:
  static constexpr int checks_per_timeout = 4;

  duration interval_;
  time_point next_check_;
  std::map<holder_id, int> missed_checks_;
};

} // namespace towpath
