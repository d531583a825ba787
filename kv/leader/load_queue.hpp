#pragma once

#include <towpath/kv/leader/lease_table.hpp>

#include <list>

namespace towpath::kv {

/// Finds the leading cached blocks of a request, and brings those that memory lacks up from the
/// slow tiers. A `pin` or `place` waits here until they have come.
class load_queue {
public:
  load_queue(const leader_config& config, tier_stack& tiers, lease_table& leases, outbox& out,
             cache_counters& counters)
      : config_(config), tiers_(tiers), leases_(leases), out_(out), counters_(counters) {}

  lookup_reply lookup(const lookup_request& wanted);

  /// How many leading blocks a load would get, if all went well.
  std::size_t count_leading(std::span<const block_key> keys) const;

  /// Starts to read the leading blocks into memory, up to half of it.
  void prefetch(std::vector<block_key> keys, bool chained);

  /// These answer now or later, unless they fail. A pin's reply repeats `promised`.
  status pin(call_id call, pin_request wanted, std::uint32_t promised, time_point deadline,
             time_point now);
  status place(call_id call, place_request wanted, time_point deadline, time_point now);

  bool contains(call_id call) const;
  void cancel(call_filter calls);

  /// Has the next `serve` answer every load with what it has.
  void stop_waiting(time_point now);

  /// Answers those whose blocks have come, or whose time is up.
  void serve(time_point now);

  /// Whether any load waits for a slow tier to write, so that there is room.
  bool waits_for_writes() const;

  time_point next_wakeup() const;

  /// Adds the loads' holds on memory to `holds`.
  status audit(std::map<block_id, std::uint32_t>& holds) const;

private:
  enum class goal { prefetch, pin, place };

  struct pending_load {
    goal aim = goal::prefetch;
    call_id call;
    block_request wanted;
    std::string from_tier;
    std::string to_tier;
    bool streaming = false;
    time_point deadline;
    /// The leading blocks, held in memory, and how many of them have been found whole.
    std::vector<block_id> blocks;
    std::size_t ready = 0;
    /// Why `blocks` is shorter than the run of cached ones, or `made` if it is not.
    room stopped_by = room::made;
    /// Whether an onward round would find more.
    bool more = false;
    /// Whether its keys were cut short before one that the client will read from a file.
    bool files_follow = false;
    /// For `place`: the keys that needed nothing, and whether the rest are queued for writing.
    std::uint32_t placed = 0;
    bool writing = false;
    time_point room_deadline;
    std::uint32_t promised = 0;
  };

  void start(pending_load load, use_kind kind, time_point now);
  const slow_tier* direct_source(const pending_load& load, const block_key& key) const;
  bool answer_with_files(pending_load& load, use_kind kind);
  void note_use(const pending_load& load, use_kind kind);
  void extend(pending_load& load, std::uint64_t max_bytes = UINT64_MAX);
  void shorten(pending_load& load, std::size_t blocks);
  void answer_pin(pending_load& load, time_point now);

  /// These return whether the load has been answered.
  bool advance(pending_load& load, time_point now);
  bool advance_placing(pending_load& load, time_point now);

  const leader_config& config_;
  tier_stack& tiers_;
  lease_table& leases_;
  outbox& out_;
  cache_counters& counters_;
  std::list<pending_load> waiting_;
};

} // namespace towpath::kv
