#pragma once

#include <towpath/messages/traffic_stats.hpp>

#include <cstdint>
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
};

} // namespace towpath
