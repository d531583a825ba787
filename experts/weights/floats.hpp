#pragma once

#include <towpath/core/dtype.hpp>

#include <array>
#include <bit>
#include <cmath>
#include <span>

namespace towpath::detail::experts {

inline float from_bf16(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16U);
}

/// Rounds to the nearest, and to even on a tie.
inline std::uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const auto rounded = std::isnan(value) ? bits | 0x400000U : bits + 0x7fffU + (bits >> 16U & 1U);
  return static_cast<std::uint16_t>(rounded >> 16U);
}

float from_f16(std::uint16_t bits);
std::uint16_t to_f16(float value);
float from_f8_e4m3(std::uint8_t bits);

inline float from_fp4(unsigned nibble) {
  static constexpr std::array<float, 16> values{0,    0.5,  1,  1.5,  2,  3,  4,  6,
                                                -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return values[nibble % values.size()];
}

/// Whether it is float32, float16 or bfloat16, which are all that the next two take.
bool is_plain_float(dtype type);

void widen(const std::byte* from, dtype type, std::span<float> to);
void narrow(std::span<const float> from, dtype type, std::byte* to);

} // namespace towpath::detail::experts
