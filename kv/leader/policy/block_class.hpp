#pragma once

#include <towpath/kv/stop_reason.hpp>

#include <cstdint>
#include <span>

namespace towpath::kv {

/// What is known of a key since its last use. All zeros stand for a key that has not been seen.
struct visit {
  static constexpr std::uint32_t max_uses = 1023;
  static constexpr std::uint32_t max_kind = 8191;
  static constexpr std::uint32_t max_pace = 255;

  std::uint32_t time;
  std::uint32_t uses : 10;
  /// The number that the `reuse_model` has given its class.
  std::uint32_t kind : 13;
  /// The running mean of the logarithm of its chain's gaps between turns, in eighths of a doubling.
  /// Zero before the first gap.
  std::uint32_t pace : 8;
  /// A load has asked for it, and the store that follows is the same visit.
  bool store_follows : 1;
};
static_assert(sizeof(visit) == 8, "a policy keeps many for each block");

/// What tells blocks apart in how soon they are used again.
struct block_class {
  static constexpr std::size_t roles = 30;
  static constexpr std::size_t paces = 32;
  static constexpr std::size_t stops = 5;

  /// A turn of a conversation with the size of its new part, the last block of a turn, or the
  /// popularity of a block that several chains share.
  std::uint8_t role = 0;
  /// The doublings in a conversation's usual gap between turns, or zero if that is not known yet.
  std::uint8_t pace = 0;
  stop_reason stop = stop_reason::unknown;
};

static_assert(block_class::roles * block_class::paces * block_class::stops < visit::max_kind);

/// Reads from the visits of a request's keys what kind of request it is, and so what class each key
/// has until its next use.
class request_shape {
public:
  /// `visits` count this request as a use. `pace` is as in `visit`.
  request_shape(std::span<const visit> visits, std::uint32_t pace, stop_reason stop);

  block_class class_of(const visit& key, bool is_last) const;

  /// A conversation's first request may follow a prompt that others share, whose gaps say nothing
  /// about the new keys.
  bool passes_on_pace() const { return depth_ >= 2; }

  /// What a chain's pace becomes with one more gap.
  static std::uint32_t next_pace(std::uint32_t pace, std::uint32_t gap);

private:
  /// The chain's earlier turns.
  std::size_t depth_ = 0;
  block_class body_;
};

} // namespace towpath::kv
