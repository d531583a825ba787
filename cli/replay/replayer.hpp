#pragma once

#include <towpath/cli/replay/trace.hpp>
#include <towpath/client/kv_cache.hpp>

namespace towpath::cli {

/// The hit rate that the nodes would have had with room for this many tokens.
struct replay_sizing {
  double factor = 0;
  std::uint64_t capacity_bytes = 0;
  std::uint64_t capacity_tokens = 0;
  double hit_rate = 0;
};

struct replay_totals {
  std::uint64_t requests = 0;
  std::uint64_t blocks = 0;
  std::uint64_t hit_blocks = 0;
  std::uint64_t stored_bytes = 0;
  std::uint64_t loaded_bytes = 0;
  std::uint64_t mismatches = 0;
  /// The most that any one request waited for.
  std::uint64_t max_round_trips = 0;
  double seconds = 0;
  /// Empty unless it was asked for.
  std::vector<replay_sizing> sizing;
};

kv_model replay_model(std::uint32_t bytes_per_token);

/// For each request in turn, loads and verifies its cached prefix, and stores the rest. The caches
/// take turns.
result<replay_totals> run_requests(const std::vector<kv_cache*>& caches,
                                   const std::vector<trace_request>& requests);

} // namespace towpath::cli
