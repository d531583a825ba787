#include <towpath/kv/leader/placement/neighbours.hpp>

#include <towpath/core/units.hpp>

namespace towpath::kv {

std::uint64_t neighbour::room(std::uint64_t reserve) const {
  const auto free = report ? report->free_bytes : 0;
  return free - std::min(free, reserve + offered_bytes);
}

std::uint64_t neighbour::window() const {
  // It holds the room for all of these until they have come, and a few keep the link busy.
  constexpr std::size_t max_offers = 4;
  if (!report || offers >= max_offers || (offers != 0 && offered_bytes > report->memory_bytes / 4))
    return 0;
  return std::clamp<std::uint64_t>(report->memory_bytes / (4 * max_offers), 1, 16 * mib);
}

std::vector<channel_id> neighbours::set_members(const std::vector<member>& others) {
  auto earlier = std::exchange(all_, {});
  for (const auto& each : others)
    if (!all_.insert(earlier.extract(each.link)).inserted)
      all_.emplace(each.link, neighbour{each});
  std::vector<channel_id> ended;
  ended.reserve(earlier.size());
  for (const auto& [link, gone] : earlier)
    ended.push_back(link);
  return ended;
}

neighbour* neighbours::find(channel_id link) {
  const auto found = all_.find(link);
  return found == all_.end() ? nullptr : &found->second;
}

duration neighbours::report_interval() const {
  return std::chrono::milliseconds{std::max<std::size_t>(100, 10 * all_.size())};
}

duration neighbours::idle_time(const neighbour& other, time_point now) const {
  const auto silence = now - other.reported_at - 2 * report_interval();
  return std::chrono::milliseconds{other.report ? other.report->idle_ms : 0} +
         std::max(silence, duration::zero());
}

} // namespace towpath::kv
