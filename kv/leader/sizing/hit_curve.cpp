#include <towpath/kv/leader/sizing/hit_curve.hpp>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace towpath::kv {
namespace {

static_assert(sizing_factors.size() == sampled_stack::levels);
constexpr std::size_t actual_level = 2;
static_assert(sizing_factors[actual_level] == 1);

// These trade work for precision. The share halves each time that the keys heard double, from
// `keys_heard_in_full` down to `steady_share`, but a small cache keeps `min_sampled_blocks`.
constexpr double keys_heard_in_full = 4096;
constexpr double steady_share = 1.0 / 32;
constexpr double min_sampled_blocks = 64;

/// The share falls in steps, since each step goes through the whole sample.
constexpr double thinning = 0.875;

} // namespace

hit_curve::hit_curve(const eviction_policy& policy) : policy_(&policy), stack_(policy) {}

template <class Act>
void hit_curve::each_sampled(std::span<const block_key> keys, Act act) {
  stack_.begin_request();
  for (std::size_t at = 0; at < keys.size(); ++at) {
    sampled_stack::key_bits key = 0;
    std::memcpy(&key, keys[at].bytes.data(), sizeof key);
    // Digests need no mixing, but keys that are only counters would all fall into the sample.
    key *= 0x9e3779b97f4a7c15U;
    if (key <= limit_) [[unlikely]]
      act(at, key);
  }
  heard_ += static_cast<double>(keys.size());
}

void hit_curve::on_lookup(std::span<const block_key> keys, bool is_own) {
  each_sampled(keys, [&](std::size_t at, sampled_stack::key_bits key) {
    const auto weight = 1 / share_;
    const auto [level, earlier_counts] = touch(at, key, std::nullopt, is_own);
    if (!is_own)
      return;
    found_[level] += weight;
    // A key is in the sample with all its uses or with none, so it adds the square of their count.
    variance_[level] += static_cast<double>(2 * earlier_counts + 1) * weight * (weight - 1);
  });
  if (is_own) {
    lookups_ += 1;
    asked_ += static_cast<double>(keys.size());
  }
  evict();
}

void hit_curve::on_use(const block_use& use) {
  each_sampled(use.keys, [&](std::size_t at, sampled_stack::key_bits key) {
    touch(at, key, policy_->class_of(at), false);
  });
  evict();
}

void hit_curve::on_stop(std::span<const block_key> keys, stop_reason /*why*/) {
  each_sampled(keys, [&](std::size_t at, sampled_stack::key_bits key) {
    stack_.reclassify(key, policy_->class_of(at));
  });
}

std::array<double, 6> hit_curve::hit_rates(double actual) const {
  actual = actual > 0 ? std::min(actual, 1.0) : 0;
  std::array<double, 6> rates{};
  rates.fill(actual);
  if (asked_ == 0)
    return rates;

  // A larger cache avoids the same part of the true misses as it does of the sample's.
  const auto misses_at = [this](std::size_t level) {
    return std::accumulate(found_.begin() + level + 1, found_.end(), 0.0);
  };
  if (const auto misses = misses_at(actual_level); misses > 0)
    for (auto level = actual_level + 1; level < rates.size(); ++level)
      rates[level] = std::clamp(actual + (1 - actual) * (1 - misses_at(level) / misses),
                                rates[level - 1], 1.0);

  // A smaller cache loses the hits of the levels beyond it. What the sample's hits are off by is
  // shared among the levels by their variance. Some is kept back for a prompt that all requests
  // begin with, which any cache would hit but which the sample has most likely passed over.
  auto error = actual * asked_;
  auto variance = lookups_ * lookups_;
  for (std::size_t level = 0; level <= actual_level; ++level) {
    error -= found_[level];
    variance += variance_[level];
  }
  for (auto level = actual_level; level > 0; --level) {
    const auto lost = (found_[level] + error * variance_[level] / variance) / asked_;
    rates[level - 1] = std::clamp(rates[level] - lost, 0.0, rates[level]);
  }
  return rates;
}

sampled_stack::sighting hit_curve::touch(std::size_t at, sampled_stack::key_bits key,
                                         std::optional<std::uint16_t> kind, bool is_counted) {
  // A cache keeps only the start of a chain that is longer than it is.
  std::size_t nearest = 0;
  while (nearest < sizing_factors.size() &&
         static_cast<double>(at) >= sizing_factors[nearest] * capacity_)
    ++nearest;
  const auto found = stack_.touch(key, nearest, kind, is_counted);
  while (stack_.size() == sampled_stack::max_entries)
    set_share(share_ * thinning);
  return found;
}

void hit_curve::evict() {
  adjust_share();
  std::array<std::size_t, sampled_stack::levels> sizes{};
  for (std::size_t level = 0; level < sizes.size(); ++level)
    sizes[level] = static_cast<std::size_t>(
        std::min<double>(sizing_factors[level] * capacity_ * share_ + 0.5, UINT32_MAX));
  stack_.evict(sizes);
}

void hit_curve::adjust_share() {
  if (capacity_ == 0)
    return;
  const auto affordable = std::min(
      std::max({steady_share, min_sampled_blocks / capacity_, keys_heard_in_full / heard_}), 1.0);
  if (share_ * thinning >= affordable)
    set_share(affordable);
  // After the capacity has shrunk, a larger share fits. Its new keys miss once at every size.
  const auto fitting = sampled_stack::max_entries * thinning / (sizing_factors.back() * capacity_);
  if (const auto larger = std::min(affordable, fitting); larger >= 2 * share_)
    set_share(larger);
}

void hit_curve::set_share(double share) {
  share_ = share;
  limit_ = share < 1 ? static_cast<std::uint64_t>(std::ldexp(share, 64)) : UINT64_MAX;
  stack_.thin_out(limit_);
}

} // namespace towpath::kv
