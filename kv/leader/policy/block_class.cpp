#include <towpath/kv/leader/policy/block_class.hpp>

#include <algorithm>
#include <bit>
#include <cmath>

namespace towpath::kv {
namespace {

/// One step in a chain may be a shared prompt, so it takes three to be sure of two gaps. From then
/// on the pace says more than the count of turns.
constexpr std::size_t paced_depth = 3;
constexpr std::size_t depths = 6;
constexpr std::size_t growths = 4;
constexpr std::size_t popularities = 8;
constexpr std::size_t first_tip = (paced_depth + 1) * growths;
constexpr std::size_t first_shared = first_tip + depths;
static_assert(first_shared + popularities == block_class::roles);
static_assert(static_cast<std::size_t>(stop_reason::aborted) + 1 == block_class::stops);

constexpr std::uint32_t steps_per_doubling = 8;

/// A logarithm, up to `levels`.
std::size_t magnitude(std::size_t count, std::size_t levels, std::size_t bits_per_level = 1) {
  return std::min<std::size_t>((std::bit_width(count) + bits_per_level - 1) / bits_per_level,
                               levels - 1);
}

} // namespace

request_shape::request_shape(std::span<const visit> visits, std::uint32_t pace, stop_reason stop) {
  // Each earlier turn of a conversation left a step in the counts along its chain.
  std::size_t unseen = 0;
  std::uint32_t next = 1;
  for (auto key = visits.rbegin(); key != visits.rend(); next = (key++)->uses) {
    unseen += key->uses == 1 ? 1 : 0;
    depth_ += key->uses > next ? 1 : 0;
  }
  const auto turn = std::min(depth_, paced_depth);
  body_ = {static_cast<std::uint8_t>(turn * growths + magnitude(unseen, growths, 2)),
           static_cast<std::uint8_t>(depth_ >= paced_depth ? pace / steps_per_doubling : 0),
           static_cast<std::size_t>(stop) < block_class::stops ? stop : stop_reason::unknown};
}

block_class request_shape::class_of(const visit& key, bool is_last) const {
  const std::size_t earlier_uses = key.uses - 1;
  if (is_last && earlier_uses == 0)
    return {static_cast<std::uint8_t>(first_tip + std::min(depth_, depths - 1))};
  // A turn that adds no block leaves no step, so in a long conversation more uses than steps do not
  // show that others share the block.
  if (earlier_uses > depth_ && depth_ < depths - 1)
    return {static_cast<std::uint8_t>(first_shared + magnitude(earlier_uses / 2, popularities))};
  return body_;
}

std::uint32_t request_shape::next_pace(std::uint32_t pace, std::uint32_t gap) {
  const auto latest = std::clamp<std::uint32_t>(
      static_cast<std::uint32_t>(std::log2(gap + 1.0) * steps_per_doubling), steps_per_doubling,
      block_class::paces * steps_per_doubling - 1);
  if (pace == 0)
    return latest;
  // Gaps have a long tail: one pause says less about the next gap than one quick turn does.
  return latest > pace ? (3 * pace + latest + 2) / 4 : (pace + latest + 1) / 2;
}

} // namespace towpath::kv
