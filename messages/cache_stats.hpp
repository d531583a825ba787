#pragma once

#include <towpath/messages/miss_reason.hpp>
#include <towpath/messages/traffic_stats.hpp>

#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

namespace towpath {

/// Totals since the node started, for a tier below memory.
struct tier_counters {
  std::uint64_t written_blocks = 0;
  std::uint64_t read_blocks = 0;
  std::uint64_t evicted_blocks = 0;
  /// Blocks that it never got: memory evicted them first, or they cannot fit.
  std::uint64_t skipped_writes = 0;
  std::uint64_t checksum_failures = 0;
  /// Orders that failed or hung.
  std::uint64_t failures = 0;
};

struct tier_stats {
  std::string name;
  std::uint64_t capacity_bytes = 0;
  std::uint64_t used_bytes = 0;
  /// Whole blocks, which a lookup finds.
  std::uint64_t blocks = 0;
  std::uint64_t unwritten_blocks = 0;
  /// Why it is passed over. Empty while it works.
  std::string problem;
  std::optional<tier_counters> counters;
  /// Blocks that loads got from it.
  std::uint64_t hit_blocks = 0;
  histogram age_at_eviction;
  /// Equal on the nodes that share the tier. Empty if it is the node's alone.
  std::string shared_as;
};

struct quota_stats {
  std::string tier;
  std::string tenant;
  std::uint64_t used_bytes = 0;
  std::uint64_t quota_bytes = 0;
};

/// What became of the blocks that lookups asked for. Both only rise, so the blocks found may fall,
/// as when a load meets damage after its lookup.
struct lookup_counts {
  std::uint64_t asked = 0;
  /// By `miss_reason`.
  std::array<std::uint64_t, miss_reason_names.size()> missed{};

  std::uint64_t found() const {
    return asked - std::accumulate(missed.begin(), missed.end(), std::uint64_t{0});
  }
};

struct usage_stats {
  std::string model;
  std::string tenant;
  lookup_counts counts;
  /// Whether it stands for the models and tenants that have no row of their own.
  bool is_others = false;
};

struct sizing_point {
  double factor = 0;
  std::uint64_t capacity_bytes = 0;
  double hit_rate = 0;
};

struct placement_counters {
  /// Blocks that members have taken: hot ones, those that it had no room for, and at a stop.
  std::uint64_t copied_blocks = 0;
  std::uint64_t passed_blocks = 0;
  std::uint64_t handed_over_blocks = 0;
  std::uint64_t received_blocks = 0;
  std::uint64_t received_bytes = 0;
  /// Its copies of other members' prefixes that have cooled.
  std::uint64_t dropped_copies = 0;
  std::uint64_t failures = 0;
};

/// What happened in one step of the history, or since the start.
struct activity {
  static constexpr std::chrono::seconds step{10};

  std::uint64_t asked_blocks = 0;
  std::uint64_t missed_blocks = 0;
  std::uint64_t evicted_blocks = 0;
  std::uint64_t loaded_bytes = 0;
  std::uint64_t stored_bytes = 0;
};

struct group_stats {
  std::string name;
  std::uint64_t world_size = 0;
  std::uint64_t workers = 0;
  bool ready = false;
};

struct namespace_stats {
  std::string model;
  std::string revision;
  std::string tenant;
  std::uint64_t blocks = 0;
  std::uint64_t bytes = 0;
  std::string tier;
};

/// What one hung client can still write to.
struct quarantine_stats {
  std::uint64_t client = 0;
  std::uint64_t bytes = 0;
};

/// Totals since the node started.
struct cache_counters {
  std::uint64_t requested_blocks = 0;
  std::uint64_t hit_blocks = 0;
  std::uint64_t stored_blocks = 0;
  std::uint64_t evicted_blocks = 0;
  std::uint64_t checksum_failures = 0;
  std::uint64_t expired_leases = 0;
  /// Loads that gave up on a slow tier, and missed.
  std::uint64_t read_timeouts = 0;
  /// Blocks that any tier evicted because their tenant had reached its quota.
  std::uint64_t quota_evictions = 0;
};

struct cache_stats {
  std::string policy;
  std::uint64_t clients = 0;
  std::uint64_t leases = 0;
  std::uint64_t waiting_stores = 0;
  std::vector<tier_stats> tiers;
  /// Each tier's largest.
  std::vector<namespace_stats> namespaces;
  std::vector<quarantine_stats> quarantined;
  std::vector<group_stats> groups;
  cache_counters counters;
  std::vector<traffic_stats> traffic;
  /// Of the stores that waited for room, or for their client's write limit.
  histogram credit_waits;
  /// The keys that it has in its shard of the directory.
  std::uint64_t directory_entries = 0;
  /// With this node.
  std::uint64_t members = 1;
  lookup_counts lookups;
  std::vector<usage_stats> usage;
  std::vector<sizing_point> sizing;
  /// Each tier's fullest.
  std::vector<quota_stats> quotas;
  placement_counters placement;
  /// The oldest step comes first, and the one under way last.
  std::vector<activity> history;
};

} // namespace towpath
