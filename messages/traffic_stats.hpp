#pragma once

#include <towpath/core/histogram.hpp>

#include <string>

namespace towpath {

/// What one transport has carried for one kind of call, since the node started.
struct traffic_stats {
  std::string transport;
  std::string operation;
  std::uint64_t bytes = 0;
  histogram latency;
};

} // namespace towpath
