#pragma once

#include <towpath/kv/leader/lease_table.hpp>
#include <towpath/kv/leader/placement/overflow.hpp>
#include <towpath/kv/leader/purges.hpp>

namespace towpath::kv {

/// Finds room in memory for stores. Those that must wait get it in order of arrival, so a large
/// one cannot starve. One that waits only for its own client's limit or tenant's quota, or out of
/// its own patience, holds nobody else up.
class store_queue {
public:
  store_queue(const leader_config& config, tier_stack& tiers, lease_table& leases,
              const purges& purged, overflow& members, outbox& out)
      : config_(config), tiers_(tiers), leases_(leases), purges_(purged), overflow_(members),
        out_(out) {}

  /// Answers now or later, unless it fails. A `patient` store waits for every slow tier that works.
  status allocate(call_id call, allocate_request wanted, bool patient, time_point now);

  bool contains(call_id call) const;
  void cancel(call_filter calls);

  /// Tells the waiting stores that the purge hits that none of their blocks got room.
  void on_purge(const purge_filter& filter);
  void refuse_all(const error& reason);
  void apply_deadlines(time_point now);

  /// Answers those that can now have room.
  void serve(time_point now);

  /// Whether the first in line waits for a slow tier to write, or one does at its tenant's quota.
  bool waits_for_writes() const;

  time_point next_wakeup() const;
  void add_stats(cache_stats& totals) const;
  status audit() const;

private:
  struct pending_store {
    call_id call;
    allocate_request wanted;
    time_point arrived;
    time_point deadline;
    /// Until then it waits for blocks to be written, and does not evict them unwritten. `never`
    /// once that time has passed.
    time_point spare_until;
    /// The same for members to take the blocks that it would evict.
    time_point pass_until;
    bool patient = false;
    bool waits_at_quota = false;
  };

  enum class attempt { answered, waits_for_room, waits_for_writes, waits_alone };

  /// What one pass over a store's keys came to.
  struct claims {
    std::vector<block_id> blocks;
    allocate_reply content;
    /// The size of the request's blocks that exist, which its own store cannot evict.
    std::uint64_t present_bytes = 0;
    bool waits_for_writes = false;
    bool waits_for_members = false;
    bool at_quota = false;

    bool waits() const { return waits_for_writes || waits_for_members; }
  };

  attempt try_allocate(pending_store& store, bool may_take_room, time_point now);
  claims claim_blocks(const pending_store& store, bool may_take_room);
  void make_room(const pending_store& store, std::uint64_t bytes, claims& made);
  std::size_t count_cached(const allocate_request& wanted, std::span<const block_id> found) const;
  bool may_overflow(const pending_store& store) const;
  void answer_purged(const pending_store& store);

  const leader_config& config_;
  tier_stack& tiers_;
  lease_table& leases_;
  const purges& purges_;
  overflow& overflow_;
  outbox& out_;
  std::list<pending_store> waiting_;
  bool waits_for_room_ = false;
  bool waits_for_writes_ = false;
  histogram waits_;
};

} // namespace towpath::kv
