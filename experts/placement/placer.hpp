#pragma once

#include <towpath/core/time.hpp>
#include <towpath/experts/placement/plan.hpp>

#include <map>

namespace towpath::detail::experts {

/// One host's part in placement: reports in, what to load and unload out. No host decides for
/// another. Each loads what the plan gives it, and unloads only what the others have taken over.
class placer {
public:
  /// How long another replica must have been up, so that routers have switched to it.
  static constexpr duration grace = std::chrono::seconds{2};

  struct change {
    bool load = true;
    std::vector<std::uint32_t> experts;
  };

  /// `batch` is the most experts that one change loads.
  placer(host_report self, std::uint32_t experts, std::size_t batch)
      : self_(std::move(self)), experts_(experts), batch_(batch) {}

  const host_report& report() const { return self_; }

  /// What the host has now, each with the rows that it has computed since it was loaded.
  void measure(const std::map<std::uint32_t, std::uint64_t>& rows, time_point now);

  void begin_drain() { self_.draining = 1; }

  /// The next change to make, given the reports of the model's other hosts. It may be empty. What
  /// it unloads leaves the report at once.
  change step(std::vector<const host_report*> hosts, time_point now);

  /// As of the last step: whether hosts that stay have all of our experts, or all that fit.
  bool is_handed_over() const { return handed_over_; }

  /// Of the last step's plan, which the hosts' memory limits.
  struct shortfall {
    /// The experts with no host, and those with fewer hosts than this one asks for.
    std::size_t unplaced = 0;
    std::size_t below_replicas = 0;

    bool operator==(const shortfall&) const = default;
  };
  shortfall lacks() const;

  /// As of the last step: how many of our experts no host that stays has.
  std::size_t only_here() const { return only_here_; }

private:
  struct survey;

  std::vector<std::uint32_t> hot_extras(const survey& cluster) const;
  std::vector<std::uint32_t> orphans(const survey& cluster) const;
  std::vector<std::uint32_t> leftovers(const survey& cluster, const std::vector<bool>& wanted,
                                       bool needs_room, time_point now);

  host_report self_;
  std::uint32_t experts_;
  std::size_t batch_;
  placement plan_;
  std::map<std::uint32_t, std::pair<std::uint64_t, double>> rows_and_rates_;
  time_point measured_at_;
  /// Since when each expert that we no longer need has been safe to unload.
  std::map<std::uint32_t, time_point> spare_since_;
  time_point orphans_since_ = never;
  bool handed_over_ = false;
  std::size_t only_here_ = 0;
};

} // namespace towpath::detail::experts
