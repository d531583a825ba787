#include <towpath/kv/directory/holder_map.hpp>

#include <algorithm>

namespace towpath::kv {

std::vector<holder_run> cover(std::span<const holder_run> runs, std::uint32_t first) {
  std::vector sorted(runs.begin(), runs.end());
  std::ranges::stable_sort(sorted, {}, &holder_run::first);
  std::vector<holder_run> chosen;
  holder_run own;
  holder_run other;
  for (auto next = sorted.begin();; first = chosen.back().end) {
    for (; next != sorted.end() && next->first <= first; ++next)
      if (auto& best = next->holder == 0 ? own : other; next->end > best.end)
        best = *next;
    auto run = own.end > first ? own : other;
    if (run.end <= first)
      return chosen;
    for (auto later = next; later != sorted.end() && later->first < run.end; ++later)
      run.end = later->holder == 0 ? later->first : run.end;
    chosen.push_back({run.holder, first, run.end});
  }
}

std::vector<bool> held_flags(std::span<const holder_run> runs, std::size_t count) {
  std::vector<bool> flags(count);
  for (const auto& run : runs)
    std::fill(flags.begin() + run.first, flags.begin() + run.end, true);
  return flags;
}

} // namespace towpath::kv
