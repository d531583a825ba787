#pragma once

#include <towpath/kv/leader/policy/eviction_policy.hpp>

#include <array>

namespace towpath::kv {

/// The multiples of the capacity that `hit_curve` reports on.
inline constexpr std::array<double, 6> sizing_factors{0.25, 0.5, 1, 2, 4, 8};

/// Estimates the hit rates that other capacities would have given.
class hit_curve {
public:
  explicit hit_curve(const eviction_policy& policy);

  void set_capacity(std::uint64_t blocks);
  void on_lookup(std::span<const block_key> keys, bool is_own);
  void on_use(const block_use& use);
  void on_stop(std::span<const block_key> keys, stop_reason why);
  std::array<double, 6> hit_rates(double actual) const;
};

} // namespace towpath::kv
