#pragma once

// Plain data only, since files that are compiled for wider instruction sets include this.
namespace towpath::detail::experts {

/// `(clamp(up) + up_offset) * g * sigmoid(alpha * g)`, where `g` is the gate, at most `limit`.
struct activation {
  float alpha = 1;
  float limit = __builtin_inff();
  float up_offset = 0;
  /// Without a gate an expert has only its up and down matrices.
  bool gated = true;
};

/// The reference kernel's `activate`.
void activate_plainly(const float* values, const activation& how, float* group);

} // namespace towpath::detail::experts
