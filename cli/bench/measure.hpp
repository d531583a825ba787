#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <functional>
#include <string>
#include <vector>

namespace towpath::cli {

struct bench_row {
  std::string name;
  double value = 0;
  std::string unit;
  std::string baseline;
  double baseline_value = 0;
  /// Above 1 means that Towpath is better.
  double ratio = 0;
};

using bench_rows = std::vector<bench_row>;

/// One run, which returns the seconds that its measured part took.
using trial = std::function<result<double>()>;

/// Medians over nine interleaved pairs, after one pair to warm up.
struct comparison {
  double seconds = 0;
  double baseline_seconds = 0;
  double ratio = 0;

  /// In GB/s, for trials that each moved `bytes`.
  bench_row as_bandwidth(std::string name, std::string baseline, std::uint64_t bytes) const;

  /// In microseconds.
  bench_row as_latency(std::string name, std::string baseline) const;
};

/// `label` is for the progress bar.
result<comparison> compare(const std::string& label, const trial& towpath, const trial& baseline);

/// The mean seconds of `repeats` calls of `work`.
result<double> time_each(std::size_t repeats, const std::function<status()>& work);

} // namespace towpath::cli
