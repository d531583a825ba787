#pragma once

#include <towpath/messages/traffic_stats.hpp>

#include <vector>

namespace towpath {

/// Totals since the host started.
struct expert_counters {
  std::uint64_t calls = 0;
  std::uint64_t rows = 0;
  std::uint64_t batches = 0;
  std::uint64_t refused_calls = 0;
  std::uint64_t expired_calls = 0;
};

/// An expert that a host holds.
struct expert_use {
  std::uint32_t layer = 0;
  std::uint32_t index = 0;
  /// The rows that it has computed since it was loaded.
  std::uint64_t rows = 0;
};

struct expert_stats {
  std::string model;
  /// Its kernel, that kernel's version and its weights' format.
  std::string numerics;
  std::uint64_t experts = 0;
  std::uint64_t weight_bytes = 0;
  std::uint64_t clients = 0;
  std::uint64_t queued_calls = 0;
  std::uint64_t queued_bytes = 0;
  expert_counters counters;
  std::vector<expert_use> held;
  std::vector<traffic_stats> traffic;
};

} // namespace towpath
