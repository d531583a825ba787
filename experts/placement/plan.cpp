#include <towpath/experts/placement/plan.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/rendezvous.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>

namespace towpath::detail::experts {
namespace {

class planner {
public:
  planner(std::uint32_t experts, std::span<const host_report* const> hosts)
      : hosts_(hosts), plan_(experts), room_(hosts.size()) {
    for (std::uint32_t host = 0; host < hosts.size(); ++host) {
      const auto& report = *hosts[host];
      room_[host] = report.takes_experts() ? std::min(report.slots, experts) : 0;
      replicas_ = std::max(replicas_, report.takes_experts() ? report.replicas : 0);
      for (const auto expert : report.held)
        if (report.slots == 0 && report.draining == 0 && expert < experts)
          plan_[expert].push_back(host);
    }
  }

  placement run() && {
    const auto takers = std::ranges::count_if(hosts_, &host_report::takes_experts);
    for (std::uint32_t round = 1; round <= replicas_; ++round)
      for (std::uint32_t expert = 0; expert < plan_.size(); ++expert)
        if (plan_[expert].size() < round && !add_replica(expert) &&
            std::ranges::count_if(plan_[expert], [this](auto host) { return is_taker(host); }) <
                takers)
          add_by_moving_another(expert);
    return std::move(plan_);
  }

private:
  bool is_taker(std::uint32_t host) const { return hosts_[host]->takes_experts(); }

  bool has(std::uint32_t host, std::uint32_t expert) const {
    return std::ranges::count(plan_[expert], host) != 0;
  }

  bool add_replica(std::uint32_t expert) {
    std::optional<std::pair<double, std::uint32_t>> best;
    for (std::uint32_t host = 0; host < hosts_.size(); ++host)
      if (room_[host] != 0 && !has(host, expert))
        best = std::max(best, std::optional{std::pair{hosts_[host]->affinity(expert), host}});
    if (!best)
      return false;
    plan_[expert].push_back(best->second);
    --room_[best->second];
    return true;
  }

  /// All room is on hosts that have the expert. One of them takes another off a host that has not.
  void add_by_moving_another(std::uint32_t expert) {
    const auto spacious =
        static_cast<std::uint32_t>(std::ranges::max_element(room_) - room_.begin());
    for (std::uint32_t other = 0; room_[spacious] != 0 && other < plan_.size(); ++other)
      for (auto& host : plan_[other])
        if (is_taker(host) && !has(host, expert) && !has(spacious, other)) {
          plan_[expert].push_back(std::exchange(host, spacious));
          --room_[spacious];
          return;
        }
  }

  std::span<const host_report* const> hosts_;
  placement plan_;
  std::vector<std::uint32_t> room_;
  std::uint32_t replicas_ = 0;
};

} // namespace

bool host_report::holds(std::uint32_t expert) const {
  return std::ranges::binary_search(held, expert);
}

double host_report::affinity(std::uint32_t expert) const {
  const auto uniform = (static_cast<double>(rendezvous_score(seed, expert) >> 12U) + 0.5) * 0x1p-52;
  return slots / -std::log(uniform);
}

placement plan_placement(std::uint32_t experts, std::span<const host_report* const> hosts) {
  return planner{experts, hosts}.run();
}

std::uint64_t plan_inputs(std::span<const host_report* const> hosts) {
  std::uint64_t digest = 0;
  for (const auto* each : hosts) {
    const std::array<std::uint64_t, 4> terms{each->seed, each->slots, each->replicas,
                                             each->draining};
    digest = checksum_of(std::as_bytes(std::span{terms}), digest);
    if (each->slots == 0)
      digest = checksum_of(std::as_bytes(std::span{each->held}), digest);
  }
  return digest;
}

} // namespace towpath::detail::experts
