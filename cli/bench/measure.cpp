#include <towpath/cli/bench/measure.hpp>

#include <towpath/cli/progress.hpp>
#include <towpath/core/fail.hpp>

#include <algorithm>

namespace towpath::cli {
namespace {

constexpr std::size_t pairs = 9;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

} // namespace

bench_row comparison::as_bandwidth(std::string name, std::string baseline,
                                   std::uint64_t bytes) const {
  const auto gigabytes = static_cast<double>(bytes) / 1e9;
  return {std::move(name),     gigabytes / seconds,          "GB/s",
          std::move(baseline), gigabytes / baseline_seconds, ratio};
}

bench_row comparison::as_latency(std::string name, std::string baseline) const {
  return {std::move(name), seconds * 1e6, "us", std::move(baseline), baseline_seconds * 1e6, ratio};
}

result<comparison> compare(const std::string& label, const trial& towpath, const trial& baseline) {
  progress_bar progress{label, pairs + 1};
  std::vector<double> ours;
  std::vector<double> theirs;
  std::vector<double> ratios;
  for (std::size_t pair = 0; pair <= pairs; ++pair) {
    TOWPATH_TRY(baseline_seconds, baseline());
    TOWPATH_TRY(seconds, towpath());
    progress.step();
    if (pair == 0)
      continue;
    ours.push_back(seconds);
    theirs.push_back(baseline_seconds);
    ratios.push_back(baseline_seconds / seconds);
  }
  return comparison{median(ours), median(theirs), median(ratios)};
}

result<double> time_each(std::size_t repeats, const std::function<status()>& work) {
  const auto start = steady_clock::now();
  for (std::size_t done = 0; done < repeats; ++done)
    TOWPATH_CHECK(work());
  return std::chrono::duration<double>{steady_clock::now() - start}.count() /
         static_cast<double>(repeats);
}

} // namespace towpath::cli
