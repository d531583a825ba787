#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace towpath {

/// Why a lookup did not find a block. The numbers are part of the protocols.
enum class miss_reason : std::uint8_t {
  /// Where a loss is recorded, this stands for no loss, or for one that costs no hit.
  never_seen = 0,
  evicted = 1,
  expired = 2,
  purged = 3,
  holder_lost = 4,
  damaged = 5,
  timed_out = 6,
};

inline constexpr std::array<std::string_view, 7> miss_reason_names{
    "never_seen", "evicted", "expired", "purged", "holder_lost", "damaged", "timed_out"};

/// For a number from another process, which may be of a later release.
constexpr miss_reason miss_reason_from(std::uint64_t number) {
  return number < miss_reason_names.size() ? static_cast<miss_reason>(number)
                                           : miss_reason::never_seen;
}

} // namespace towpath
