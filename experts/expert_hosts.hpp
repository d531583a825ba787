#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace towpath {

struct expert_host {
  /// The node's HOST:PORT, or a gRPC worker's grpc://HOST:PORT.
  std::string address;
  /// The transport to use for it. Empty means the best that works.
  std::string transport;
};

struct expert_host_status {
  std::string address;
  std::string transport;
  /// Why it gets no calls. Empty while it does.
  std::string problem;
  /// Its kernel, that kernel's version and its weights' format.
  std::string numerics;
  std::uint64_t experts = 0;
  /// The requests that it has served on this connection.
  std::uint64_t answered = 0;
  /// Whether a request to it is overdue, so that other replicas are preferred.
  bool late = false;
  /// Why it gets some or all calls only as a last resort. Empty if it shares the load.
  std::string standby = {};
};

struct experts_model {
  std::string name;
  std::uint32_t hidden_size = 0;
  std::uint32_t experts_a_layer = 0;
  /// Those that have experts.
  std::vector<std::uint32_t> layers;
};

/// The experts of one layer that no host in use has.
struct missing_experts {
  std::uint32_t layer = 0;
  std::vector<std::uint32_t> ids;
};

/// What shapes the experts' output, for the key of a cache of anything that is computed from it.
struct experts_identity {
  /// Covers all values of each expert, and the kernel and quantisation that serve it now. It is
  /// empty if that cannot be known, as for an expert that a gRPC worker serves.
  std::string digest;
  /// If it is the same before and after some calls, then `digest` held for all of them.
  std::uint64_t stamp = 0;
};

/// Totals since the router was made.
struct experts_counters {
  std::uint64_t calls = 0;
  /// Requests that failed, and requests that were also sent to a second replica for being late.
  std::uint64_t retries = 0;
  std::uint64_t hedges = 0;
  /// Rows from a replica with another kernel or quantisation, whose bits may differ.
  std::uint64_t other_numerics_rows = 0;
};

} // namespace towpath
