#pragma once

#include <towpath/actors/lease_ledger.hpp>
#include <towpath/actors/range_allocator.hpp>

#include <map>
#include <set>
#include <vector>

namespace towpath {

/// Hands out a fixed budget in order of arrival, so a large request cannot starve. A request that
/// waits only for its own holder's limit holds nobody else up. The credits that it has granted are
/// leases in a `lease_ledger`.
class credit_ledger {
public:
  struct request {
    holder_id holder{};
    std::uint64_t size = 1;
    time_point deadline = never;
    when_hung if_hung = when_hung::quarantine;
    std::uint64_t tag = 0;
  };

  /// How a request ended. Each gets exactly one.
  struct decision {
    lease_id lease{};
    result<credit> outcome;
  };

  static status check(const credit_pool_config& config);

  /// `config` has passed `check`.
  explicit credit_ledger(const credit_pool_config& config);

  /// Returns the id that the request's decision, and then its credit, will carry.
  lease_id acquire(const request& wanted, time_point now);

  status release(holder_id holder, lease_id lease, time_point now);

  /// Ends the holder's waiting requests that have `tag`.
  void cancel(holder_id holder, std::uint64_t tag, time_point now);

  /// The holder is alive, which also lifts its quarantine.
  void renew(holder_id holder, time_point now);

  /// The holder is dead. Takes back all that it holds, and ends its requests.
  void revoke(holder_id holder, time_point now);

  /// Applies deadlines, and deals with hung holders.
  void advance(time_point now);

  time_point next_wakeup() const;

  std::vector<decision> take_decisions() { return std::exchange(decisions_, {}); }

  credit_pool_stats stats() const;

  /// Recounts everything, and describes the first inconsistency. For tests and the simulator.
  status audit() const;

private:
  result<std::uint64_t> size_for(std::uint64_t asked) const;
  void serve_queue(time_point now);
  void decide(lease_id lease, result<credit> outcome);
  void end_requests(holder_id holder, std::optional<std::uint64_t> tag, const error& reason);

  credit_pool_config config_;
  range_allocator space_;
  lease_ledger<range> leases_;
  std::uint64_t last_lease_ = 0;
  /// Ids rise, so this is in order of arrival.
  std::map<lease_id, request> queue_;
  std::set<std::pair<time_point, lease_id>> deadlines_;
  std::vector<decision> decisions_;
};

} // namespace towpath
