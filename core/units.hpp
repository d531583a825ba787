#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <cstdint>
#include <string>
#include <string_view>

namespace towpath {

inline constexpr std::uint64_t kib = 1024;
inline constexpr std::uint64_t mib = 1024 * kib;
inline constexpr std::uint64_t gib = 1024 * mib;

constexpr std::uint64_t divide_up(std::uint64_t value, std::uint64_t unit) {
  return value / unit + (value % unit == 0 ? 0 : 1);
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return divide_up(value, unit) * unit;
}

/// Reads "512MiB", "4GB", "4g" or "1.5 GiB". kB, MB and so on are decimal; the rest are binary.
result<std::uint64_t> parse_size(std::string_view text);

/// Reads "250ms", "3s", "5m", "2h" or "1d". A bare number is seconds.
result<duration> parse_duration(std::string_view text);

/// Reads a whole number from `least` to `most`, in which underscores may group the digits.
result<std::uint64_t> parse_count(std::string_view text, std::uint64_t least, std::uint64_t most);

std::string format_size(std::uint64_t bytes);

std::string format_duration(duration time);

} // namespace towpath
