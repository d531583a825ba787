#pragma once

#include <towpath/transports/net/waiter.hpp>
#include <towpath/transports/transport.hpp>

#include <list>

namespace towpath::tcp {

/// One channel's transfers and pulls that nobody blocks for. Sixteen run at once, and the rest wait
/// in order. Each channel has its own, so a peer that hangs fills only that one. Thread-safe.
class transfer_queue : public std::enable_shared_from_this<transfer_queue> {
public:
  struct job {
    std::function<task<result<transfer_report>>(const waiter&)> run;
    /// May be empty.
    std::function<bool()> stopped;
    transfer_callback done;
  };

  void add(event_loop& loop, job fresh);

private:
  static task<status> run_jobs(std::shared_ptr<transfer_queue> self, event_loop& loop);
  static task<status> end_stopped_jobs(std::shared_ptr<transfer_queue> self, event_loop& loop);

  /// Nothing once the queue is empty, and the caller then no longer counts as running.
  std::optional<job> take_next();

  /// Nothing once the queue is empty, and the caller then no longer counts as checking.
  std::optional<std::list<job>> take_stopped();

  std::mutex mutex_;
  std::list<job> waiting_;
  unsigned running_ = 0;
  bool checking_ = false;
};

} // namespace towpath::tcp
