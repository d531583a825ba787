#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace towpath {

struct tier_stats {
  std::string name;
  std::uint64_t capacity_bytes = 0;
  std::uint64_t used_bytes = 0;
  /// Whole blocks, which a lookup finds.
  std::uint64_t blocks = 0;
};

struct namespace_stats {
  std::string model;
  std::string revision;
  std::string tenant;
  std::uint64_t blocks = 0;
  std::uint64_t bytes = 0;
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
};

struct cache_stats {
  std::string policy;
  std::uint64_t clients = 0;
  std::uint64_t leases = 0;
  std::uint64_t waiting_stores = 0;
  std::vector<tier_stats> tiers;
  /// The largest ones.
  std::vector<namespace_stats> namespaces;
  std::vector<quarantine_stats> quarantined;
  cache_counters counters;
};

} // namespace towpath
