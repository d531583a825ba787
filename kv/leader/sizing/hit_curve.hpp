#pragma once

#include <towpath/kv/leader/sizing/sampled_stack.hpp>

namespace towpath::kv {

/// The multiples of the capacity that `hit_curve` reports on.
inline constexpr std::array<double, 6> sizing_factors{0.25, 0.5, 1, 2, 4, 8};

/// Estimates the hit rates that other capacities would have given, in bounded memory.
///
/// A share of the keys, chosen by their bits, goes through miniature caches that are smaller by the
/// same share. The share starts at all keys, and falls as the sample fills and as requests add up.
class hit_curve {
public:
  /// `policy` is the memory tier's, and must outlive this.
  explicit hit_curve(const eviction_policy& policy);

  /// May change at any time, and may exceed what the policy's own tier holds.
  void set_capacity(std::uint64_t blocks) { capacity_ = static_cast<double>(blocks); }

  /// Call this before the policy hears of the request. Every key is taken to be stored afterwards.
  /// A lookup that is not `is_own` changes what is cached but is not counted, so it may come twice.
  void on_lookup(std::span<const block_key> keys, bool is_own);

  /// Call this right after each `on_use` of the policy.
  void on_use(const block_use& use);

  /// Call this right after each `on_stop` of the policy.
  void on_stop(std::span<const block_key> keys, stop_reason why);

  /// One rate for each of `sizing_factors`, none lower than the one before. `actual` is the true
  /// hit rate of the own lookups so far, and is the result for the factor 1.
  std::array<double, 6> hit_rates(double actual) const;

  /// The keys in the sample now, which never reach `sampled_stack::max_entries`.
  std::size_t sampled_keys() const { return stack_.size(); }

private:
  /// Calls `act` with the position and the bits of each key that is in the sample.
  template <class Act>
  void each_sampled(std::span<const block_key> keys, Act act);

  sampled_stack::sighting touch(std::size_t at, sampled_stack::key_bits key,
                                std::optional<std::uint16_t> kind, bool is_counted);
  void evict();
  void adjust_share();
  void set_share(double share);

  const eviction_policy* policy_;
  sampled_stack stack_;
  double capacity_ = 0;
  double share_ = 1;
  /// The keys up to this one are in the sample.
  sampled_stack::key_bits limit_ = UINT64_MAX;
  /// The keys that all calls have named.
  double heard_ = 0;
  /// The own lookups, and the keys that they have named.
  double lookups_ = 0;
  double asked_ = 0;
  /// An estimate of how many of those were at each level, and then at none.
  std::array<double, sampled_stack::levels + 1> found_{};
  /// The variance that sampling gives each of those estimates.
  std::array<double, sampled_stack::levels + 1> variance_{};
};

} // namespace towpath::kv
