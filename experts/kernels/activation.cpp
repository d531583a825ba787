#include <towpath/experts/kernels/kernel.hpp>

#include <algorithm>
#include <cmath>

namespace towpath::detail::experts {

void activate_plainly(const float* values, const activation& how, float* group) {
  for (std::size_t at = 0; at < group_inputs; ++at) {
    const auto gate = std::min(values[at], how.limit);
    const auto up = std::clamp(values[group_inputs + at], -how.limit, how.limit);
    group[at] = (up + how.up_offset) * (gate / (1 + std::exp(gate * -how.alpha)));
  }
}

} // namespace towpath::detail::experts
