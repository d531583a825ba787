#pragma once

#include <towpath/experts/kernels/vector_basics.hpp>

namespace towpath::detail::experts {

template <class Isa>
struct vector_activation {
  using floats = typename Isa::floats;
  using words = typename Isa::words;

  static constexpr std::size_t lanes = sizeof(floats) / sizeof(float);

  /// A NaN stays one.
  static floats clamp(floats value, float least, float most) {
    value = value < least ? least - floats{} : value;
    return value > most ? most - floats{} : value;
  }

  /// A power of two, times a Taylor series of the remainder.
  static floats exponential(floats x) {
    x = clamp(x, -87, 88);
    const auto shifted = x * 1.44269504F + rounder;
    const auto power = shifted - rounder;
    const auto rest = x - power * 0.693359375F + power * 2.12194440e-4F;
    auto series = 1.0F / 5040 - floats{};
    constexpr float factors[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    for (const float factor : factors)
      series = Isa::multiply_add(series, rest, factor - floats{});
    return series * reinterpret_cast<floats>((reinterpret_cast<words>(shifted) + 127) << 23);
  }

  static void activate(const float* values, const activation& how, float* group) {
    for (std::size_t at = 0; at < group_inputs; at += lanes) {
      const auto gate = clamp(load<floats>(values + at), -__builtin_inff(), how.limit);
      const auto up = clamp(load<floats>(values + group_inputs + at), -how.limit, how.limit);
      store(group + at, (up + how.up_offset) * (gate / (1 + exponential(gate * -how.alpha))));
    }
  }
};

} // namespace towpath::detail::experts
