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

  /// `exp(x)` is `power * (1 + rest * series)`: a power of two, times a Taylor series.
  struct exponential_parts {
    floats power;
    floats rest;
    floats series;
  };

  [[gnu::always_inline]] static exponential_parts split_exponential(floats x) {
    x = clamp(x, -87, 88);
    const auto shifted = x * 1.44269504F + rounder;
    const auto exponent = shifted - rounder;
    const auto rest = x - exponent * 0.693359375F + exponent * 2.12194440e-4F;
    auto series = 1.0F / 5040 - floats{};
    constexpr float factors[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1};
    for (const float factor : factors)
      series = Isa::multiply_add(series, rest, factor - floats{});
    return {reinterpret_cast<floats>((reinterpret_cast<words>(shifted) + 127) << 23), rest, series};
  }

  static floats exponential(floats x) {
    const auto [power, rest, series] = split_exponential(x);
    return Isa::multiply_add(series, rest, 1 - floats{}) * power;
  }

  /// `cap * tanh(x / cap)`. It takes `exp - 1` from the series, so that small values keep their
  /// precision.
  static floats softcap(floats x, float cap) {
    const auto [power, rest, series] = split_exponential(x * (2 / cap));
    const auto less_one = Isa::multiply_add(series * rest, power, power - 1);
    return less_one / (less_one + 2) * cap;
  }

  template <nonlinearity Function>
  [[gnu::always_inline]] static floats apply(const activation& how, floats x) {
    if constexpr (Function == nonlinearity::swish) {
      return x / (1 + exponential(x * -how.alpha));
    } else if constexpr (Function == nonlinearity::gelu_tanh) {
      return x / (1 + exponential(-x * (gelu_linear + gelu_cubic * x * x)));
    } else if constexpr (Function == nonlinearity::softcapped_swish) {
      return softcap(x, how.gate_cap) / (1 + exponential(-x));
    } else {
      x = clamp(x, 0, __builtin_inff());
      return Function == nonlinearity::relu ? x : x * x;
    }
  }

  template <nonlinearity Function>
  static void activate_with(const float* values, const activation how, float* group) {
    constexpr auto infinity = __builtin_inff();
    for (std::size_t at = 0; at < group_inputs; at += lanes) {
      const auto first = load<floats>(values + at);
      if (!how.gated) {
        store(group + at, apply<Function>(how, first));
        continue;
      }
      const auto gate = how.limit_after ? clamp(apply<Function>(how, first), -infinity, how.limit)
                                        : apply<Function>(how, clamp(first, -infinity, how.limit));
      auto up = clamp(load<floats>(values + group_inputs + at), -how.limit, how.limit);
      if constexpr (Function == nonlinearity::softcapped_swish)
        up = softcap(up, how.up_cap);
      store(group + at, (up + how.up_offset) * gate);
    }
  }

  static void activate(const float* values, const activation& how, float* group) {
    using enum nonlinearity;
    switch (how.function) {
    case swish:
      return activate_with<swish>(values, how, group);
    case gelu_tanh:
      return activate_with<gelu_tanh>(values, how, group);
    case relu:
      return activate_with<relu>(values, how, group);
    case relu_squared:
      return activate_with<relu_squared>(values, how, group);
    case softcapped_swish:
      return activate_with<softcapped_swish>(values, how, group);
    }
  }
};

} // namespace towpath::detail::experts
