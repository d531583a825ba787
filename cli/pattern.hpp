#pragma once

#include <cstdint>
#include <span>

namespace towpath::cli {

/// Test bytes that are a function of a number alone, and differ in every word from any other's.
class pattern {
public:
  explicit pattern(std::uint64_t number) : start_(scramble(scramble(number + step))) {}

  void fill(std::span<std::uint64_t> words) const {
    for (std::size_t at = 0; at < words.size(); ++at)
      words[at] = start_ + at * step;
  }

  bool matches(std::span<const std::uint64_t> words) const {
    std::uint64_t difference = 0;
    for (std::size_t at = 0; at < words.size(); ++at)
      difference |= words[at] ^ (start_ + at * step);
    return difference == 0;
  }

private:
  static constexpr std::uint64_t step = 0x9e3779b97f4a7c15;

  /// One to one.
  static std::uint64_t scramble(std::uint64_t value) { return (value ^ value >> 31U) * step; }

  std::uint64_t start_;
};

} // namespace towpath::cli
