#include <towpath/kv/directory/lost_keys.hpp>

#include <bit>

namespace towpath::kv {
namespace {

constexpr unsigned min_position_bits = 10;
constexpr std::size_t max_buckets = std::size_t{1} << 18U;
constexpr unsigned reason_bits = 3;
constexpr std::uint32_t reason_mask = (1U << reason_bits) - 1;

// At this load few buckets overflow, and forget their oldest entry.
constexpr std::size_t keys_per_bucket = 10;

std::uint32_t fingerprint_of(std::uint64_t tag) {
  return static_cast<std::uint32_t>(tag >> min_position_bits) << reason_bits;
}

} // namespace

void lost_keys::add(std::uint64_t tag, miss_reason why) {
  if (why == miss_reason::never_seen)
    return;
  if (base_ == 0) {
    // Only a figure suffers without it.
    if (!buckets_.try_ensure(std::size_t{1} << min_position_bits))
      return;
    base_ = buckets_.size();
  }
  if (added_ > base_ * keys_per_bucket && base_ < max_buckets && buckets_.try_ensure(2 * base_))
    split_one();
  const auto fingerprint = fingerprint_of(tag);
  auto moving = fingerprint | static_cast<std::uint32_t>(why);
  for (auto& entry : buckets_[position_of(tag)]) {
    std::swap(entry, moving);
    if (moving == 0)
      break;
    if ((moving & ~reason_mask) == fingerprint)
      return;
  }
  ++added_;
}

void lost_keys::split_one() {
  const auto bit = static_cast<unsigned>(std::countr_zero(base_)) - min_position_bits + reason_bits;
  std::array<std::size_t, 2> filled{};
  for (const auto entry : std::exchange(buckets_[split_], {}))
    if (const auto half = entry >> bit & 1U; entry != 0)
      buckets_[split_ + half * base_][filled[half]++] = entry;
  if (++split_ == base_) {
    base_ *= 2;
    split_ = 0;
  }
}

miss_reason lost_keys::find(std::uint64_t tag) const {
  if (base_ != 0)
    for (const auto entry : buckets_[position_of(tag)])
      if ((entry & ~reason_mask) == fingerprint_of(tag))
        return miss_reason_from(entry & reason_mask);
  return miss_reason::never_seen;
}

} // namespace towpath::kv
