#include <towpath/experts/kernels/kernel.hpp>

#include <algorithm>
#include <cmath>

namespace towpath::detail::experts {
namespace {

float softcap(float x, float cap) {
  return cap * std::tanh(x / cap);
}

float apply(const activation& how, float x) {
  switch (how.function) {
  case nonlinearity::swish:
    return x / (1 + std::exp(x * -how.alpha));
  case nonlinearity::gelu_tanh:
    return x / (1 + std::exp(-x * (gelu_linear + gelu_cubic * x * x)));
  case nonlinearity::relu:
    return std::max(x, 0.0F);
  case nonlinearity::relu_squared:
    return std::max(x, 0.0F) * std::max(x, 0.0F);
  case nonlinearity::softcapped_swish:
    return softcap(x, how.gate_cap) / (1 + std::exp(-x));
  }
  __builtin_unreachable();
}

} // namespace

void activate_plainly(const float* values, const activation& how, float* group) {
  for (std::size_t at = 0; at < group_inputs; ++at) {
    if (!how.gated) {
      group[at] = apply(how, values[at]);
      continue;
    }
    const auto gate = how.limit_after ? std::min(apply(how, values[at]), how.limit)
                                      : apply(how, std::min(values[at], how.limit));
    auto up = std::clamp(values[group_inputs + at], -how.limit, how.limit);
    if (how.function == nonlinearity::softcapped_swish)
      up = softcap(up, how.up_cap);
    group[at] = (up + how.up_offset) * gate;
  }
}

} // namespace towpath::detail::experts
