#pragma once

#include <towpath/core/backoff.hpp>
#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <string>

namespace towpath::kv {

/// Whether a slow tier may be used, when to try it again, and how long stores may wait for it.
class tier_health {
public:
  /// `max_wait` is zero for a tier that stores never wait for.
  tier_health(std::string name, duration max_wait);

  /// It has answered an order without a failure.
  void on_answer();

  /// Each byte that it writes earns stores the right to wait for it a little.
  void on_written(std::uint64_t bytes);

  /// A tier that cannot be written to may still be `readable`.
  void on_failure(const error& cause, bool readable, time_point now);

  /// Tells whether any store is waiting for it from `now` on.
  void set_awaited(bool awaited, time_point now);

  bool readable() const { return readable_; }
  bool is_worth_waiting_for() const { return readable_ && !failing_ && wait_budget_ > duration{}; }

  /// Whether the last write failed, or nothing has been answered since a failure.
  bool failing() const { return failing_ || !readable_; }
  time_point retry_at() const { return retry_at_; }
  void retry_now() { retry_at_ = {}; }

  /// When the stores that wait for it will have used up their time.
  time_point wait_ends() const;

  /// With the tier's name. Meaningful while it is failing.
  const error& problem() const { return problem_; }

  /// For when no write is left that could show whether it has recovered.
  void clear_write_failure() { recover(readable_, false); }

private:
  void recover(bool readable, bool failing);

  std::string name_;
  duration max_wait_;
  /// Waiting uses this up, and writes refill it.
  duration wait_budget_;
  time_point awaited_since_ = never;
  bool readable_ = true;
  bool failing_ = false;
  error problem_;
  backoff backoff_;
  time_point retry_at_;
};

} // namespace towpath::kv
