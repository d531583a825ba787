#include <towpath/kv/leader/idle_times.hpp>

namespace towpath::kv {

idle_times::milliseconds idle_times::median() const {
  constexpr std::size_t sample = 128;
  std::vector<milliseconds> times;
  const auto step = std::max<std::size_t>(used_at_.size() / sample, 1);
  for (std::size_t at = 1; at < used_at_.size(); at += step)
    if (const auto block = static_cast<block_id>(at); memory_.state(block) == block_state::whole)
      times.push_back(of(block));
  if (times.empty())
    return 0;
  std::ranges::nth_element(times, times.begin() + std::ssize(times) / 2);
  return times[times.size() / 2];
}

} // namespace towpath::kv
