#pragma once

#include <towpath/core/activation.hpp>

// Plain data only, since files that are compiled for wider instruction sets include this.
namespace towpath::detail::experts {

using detail::activation;
using detail::nonlinearity;

/// The reference kernel's `activate`.
void activate_plainly(const float* values, const activation& how, float* group);

} // namespace towpath::detail::experts
