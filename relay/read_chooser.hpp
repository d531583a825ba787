#pragma once

#include <towpath/core/time.hpp>

#include <algorithm>
#include <array>

namespace towpath::detail::relay {

/// Learns from a sender's own large puts whether they arrive sooner if the receiver reads them in
/// place through the kernel, or if the sender stages them. That depends on the processor, on the
/// number of free cores and on the size of the source's pages, so no table could say.
class read_chooser {
public:
  /// Smaller puts take too little time to measure, or to gain from two sides that work at once.
  static constexpr std::uint64_t min_bytes = 8 << 20;

  /// Whether the next put is to be staged.
  bool choose() {
    const auto number = choices_++;
    if (number < 2 * first_trials)
      return number >= first_trials;
    return staging_leads() != (number % trial_period == 0);
  }

  void record(bool staged, std::uint64_t bytes, duration time) {
    auto& speeds = speeds_[staged ? 1 : 0];
    std::shift_right(speeds.begin(), speeds.end(), 1);
    speeds[0] =
        static_cast<double>(bytes) / static_cast<double>(std::max(time, duration{1}).count());
  }

private:
  static constexpr std::uint64_t first_trials = 2;
  /// Every so often the slower way is tried again.
  static constexpr std::uint64_t trial_period = 64;
  /// Staging takes time of the sender's, so it has to be clearly faster.
  static constexpr double staging_margin = 1.1;

  /// Other work only ever slows a transfer, so each way counts by the best of its latest.
  bool staging_leads() const {
    return std::ranges::max(speeds_[1]) > staging_margin * std::ranges::max(speeds_[0]);
  }

  std::uint64_t choices_ = 0;
  std::array<std::array<double, 4>, 2> speeds_{};
};

} // namespace towpath::detail::relay
