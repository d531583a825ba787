#pragma once

#include <towpath/core/time.hpp>

#include <algorithm>
#include <array>
#include <cstdint>

namespace towpath {

/// Counts lengths of time, from a call's latency to a block's age.
struct histogram {
  /// In seconds. One more count takes what is beyond the last.
  static constexpr std::array<double, 18> bounds{1e-4, 3e-4, 1e-3, 3e-3, 0.01,  0.03,
                                                 0.1,  0.3,  1,    3,    10,    30,
                                                 100,  300,  1000, 3600, 10800, 86400};

  std::array<std::uint64_t, bounds.size() + 1> counts{};
  double sum = 0;

  void add(std::chrono::duration<double> time) {
    const auto seconds = std::max(time.count(), 0.0);
    ++counts[std::ranges::lower_bound(bounds, seconds) - bounds.begin()];
    sum += seconds;
  }
};

} // namespace towpath
