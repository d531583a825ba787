#include <towpath/experts/placement/placer.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace towpath::detail::experts {
namespace {

constexpr std::chrono::duration<double> load_memory{5};

// A replica is hot above this many times the mean, and above this many rows a second. One that was
// added for that stays until the load has fallen well below, so that it does not come and go.
constexpr double hot_factor = 2;
constexpr double min_hot_load = 10;
constexpr double cooled_share = 0.6;

} // namespace

struct placer::survey {
  /// In the plan's order.
  std::vector<const host_report*> hosts;
  std::uint32_t own = 0;
  /// For each expert: the other hosts that have it and are not leaving.
  placement others;
};

void placer::measure(const std::map<std::uint32_t, std::uint64_t>& rows, time_point now) {
  const std::chrono::duration<double> elapsed = now - std::exchange(measured_at_, now);
  const auto kept = std::exp(-elapsed / load_memory);
  auto earlier = std::exchange(rows_and_rates_, {});
  self_.held.clear();
  self_.load.clear();
  for (const auto& [expert, count] : rows) {
    const auto [before, rate] = earlier[expert];
    const auto fresh = static_cast<double>(count - std::min(count, before));
    const auto next = rate * kept + fresh / load_memory.count();
    rows_and_rates_[expert] = {count, next};
    self_.held.push_back(expert);
    self_.load.push_back(static_cast<std::uint32_t>(std::min(next, 1e9)));
  }
}

placer::change placer::step(std::vector<const host_report*> hosts, time_point now) {
  hosts.push_back(&self_);
  std::ranges::sort(hosts, {}, &host_report::seed);
  if (const auto inputs = plan_inputs(hosts); std::exchange(self_.plan, inputs) != inputs)
    plan_ = plan_placement(experts_, hosts);
  const auto own = static_cast<std::uint32_t>(std::ranges::find(hosts, &self_) - hosts.begin());
  survey cluster{std::move(hosts), own, placement(experts_)};
  for (std::uint32_t host = 0; host < cluster.hosts.size(); ++host)
    for (const auto expert : cluster.hosts[host]->held)
      if (host != own && cluster.hosts[host]->draining == 0 && expert < experts_)
        cluster.others[expert].push_back(host);
  const bool nobody_has_room =
      std::ranges::any_of(plan_, [](const auto& replicas) { return replicas.empty(); }) &&
      std::ranges::none_of(cluster.hosts, &host_report::has_room);
  only_here_ = std::ranges::count_if(
      self_.held, [&](std::uint32_t expert) { return cluster.others[expert].empty(); });
  handed_over_ = nobody_has_room || only_here_ == 0;
  if (!self_.takes_experts())
    return {};

  std::vector<std::uint32_t> due;
  for (std::uint32_t expert = 0; expert < experts_; ++expert)
    if (std::ranges::count(plan_[expert], own) != 0)
      due.push_back(expert);
  std::ranges::stable_sort(due, {}, [&](auto expert) { return cluster.others[expert].size(); });
  const auto extras = hot_extras(cluster);
  due.insert(due.end(), extras.begin(), extras.end());
  due.resize(std::min<std::size_t>(due.size(), self_.slots));
  std::vector<bool> wanted(experts_);
  for (const auto expert : due)
    wanted[expert] = true;
  std::erase_if(due, [this](std::uint32_t expert) { return self_.holds(expert); });

  const auto room = self_.slots - std::min<std::size_t>(self_.slots, self_.held.size());
  if (auto spare = leftovers(cluster, wanted, due.size() > room, now); !spare.empty()) {
    for (const auto expert : spare) {
      const auto at = std::ranges::lower_bound(self_.held, expert);
      self_.load.erase(self_.load.begin() + (at - self_.held.begin()));
      self_.held.erase(at);
    }
    return {false, std::move(spare)};
  }
  auto unserved = orphans(cluster);
  orphans_since_ = unserved.empty() ? never : std::min(orphans_since_, now);
  if (due.empty() && !unserved.empty() && now >= orphans_since_ + grace)
    due = std::move(unserved);
  due.resize(std::min({due.size(), room, batch_}));
  return {true, std::move(due)};
}

placer::shortfall placer::lacks() const {
  shortfall found;
  for (const auto& replicas : plan_) {
    found.unplaced += replicas.empty() ? 1 : 0;
    found.below_replicas += replicas.size() < self_.replicas ? 1 : 0;
  }
  return found;
}

/// The hot experts that we should have beyond the plan, the hottest first.
std::vector<std::uint32_t> placer::hot_extras(const survey& cluster) const {
  std::vector<double> load(experts_);
  std::vector<std::uint32_t> planned(cluster.hosts.size());
  for (const auto* host : cluster.hosts)
    for (std::size_t at = 0; at < std::min(host->held.size(), host->load.size()); ++at)
      if (host->held[at] < experts_)
        load[host->held[at]] += host->load[at];
  for (const auto& replicas : plan_)
    for (const auto host : replicas)
      ++planned[host];
  const auto mean = std::reduce(load.begin(), load.end()) /
                    std::max(std::reduce(planned.begin(), planned.end()), 1U);
  const auto bearable = std::max(hot_factor * mean, min_hot_load);
  std::vector<std::uint32_t> extras;
  for (std::uint32_t expert = 0; expert < experts_; ++expert) {
    const auto& replicas = plan_[expert];
    const auto needed = load[expert] / (self_.holds(expert) ? bearable * cooled_share : bearable);
    if (needed <= static_cast<double>(replicas.size()) ||
        std::ranges::count(replicas, cluster.own) != 0)
      continue;
    auto ahead = replicas.size();
    for (std::uint32_t host = 0; host < cluster.hosts.size(); ++host) {
      const auto& other = *cluster.hosts[host];
      if (other.takes_experts() && planned[host] < other.slots &&
          std::ranges::count(replicas, host) == 0 &&
          other.affinity(expert) > self_.affinity(expert))
        ++ahead;
    }
    if (needed > static_cast<double>(ahead))
      extras.push_back(expert);
  }
  std::ranges::stable_sort(extras, std::greater{}, [&load](auto expert) { return load[expert]; });
  return extras;
}

/// Those that nobody serves, and that we are the first of the hosts with room for. Their planned
/// hosts may be full of experts that they cannot give up yet.
std::vector<std::uint32_t> placer::orphans(const survey& cluster) const {
  std::vector<std::uint32_t> found;
  for (std::uint32_t expert = 0; expert < experts_; ++expert)
    if (cluster.others[expert].empty() && !self_.holds(expert) &&
        std::ranges::none_of(cluster.hosts, [&](const host_report* other) {
          return other->has_room() && other->affinity(expert) > self_.affinity(expert);
        }))
      found.push_back(expert);
  return found;
}

/// An expert goes once all of its planned hosts have it. When we need the room, one host that is
/// sure to keep it longer is enough. All must have one plan, or each could count on another.
std::vector<std::uint32_t> placer::leftovers(const survey& cluster, const std::vector<bool>& wanted,
                                             bool needs_room, time_point now) {
  const bool agreed = std::ranges::all_of(
      cluster.hosts, [this](const host_report* each) { return each->plan == self_.plan; });
  auto earlier = std::exchange(spare_since_, {});
  std::vector<std::uint32_t> spare;
  for (const auto expert : self_.held) {
    if (wanted[expert] || !agreed)
      continue;
    const auto& planned = plan_[expert];
    const auto has_it = [&](std::uint32_t host) { return cluster.hosts[host]->holds(expert); };
    const auto keeps_it = [&](std::uint32_t host) {
      return std::ranges::count(planned, host) != 0 ||
             cluster.hosts[host]->affinity(expert) > self_.affinity(expert);
    };
    if (needs_room ? std::ranges::none_of(cluster.others[expert], keeps_it)
                   : planned.empty() || !std::ranges::all_of(planned, has_it))
      continue;
    if (const auto since = earlier.try_emplace(expert, now).first->second; now >= since + grace)
      spare.push_back(expert);
    else
      spare_since_[expert] = since;
  }
  return spare;
}

} // namespace towpath::detail::experts
