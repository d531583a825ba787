#pragma once

// Plain data only, since GPU kernels and files that are compiled for wider instruction sets include
// this.
namespace towpath::detail {

/// What is applied to an expert's gate, or to its up values if it has no gate.
enum class nonlinearity : unsigned char {
  /// `x * sigmoid(alpha * x)`, which is SiLU where `alpha` is 1.
  swish,
  /// GELU in its approximation by tanh.
  gelu_tanh,
  relu,
  relu_squared,
  /// `softcap(x, gate_cap) * sigmoid(x)`, and the ups become `softcap(up, up_cap)`, where
  /// `softcap(x, cap)` is `cap * tanh(x / cap)`.
  softcapped_swish,
};

/// `(clamp(up, -limit, limit) + up_offset) * function(min(gate, limit))`, or just `function(up)`
/// without a gate.
struct activation {
  float alpha = 1;
  float limit = __builtin_inff();
  float up_offset = 0;
  /// Without a gate an expert has only its up and down matrices.
  bool gated = true;
  nonlinearity function = nonlinearity::swish;
  /// Whether `limit` caps the function's result instead of the gate.
  bool limit_after = false;
  float gate_cap = 1;
  float up_cap = 1;

  bool operator==(const activation&) const = default;
};

/// GELU by tanh equals `x * sigmoid(x * (gelu_linear + gelu_cubic * x * x))`, which does not cancel
/// for negative `x`.
inline constexpr float gelu_linear = 1.59576912F;
inline constexpr float gelu_cubic = 0.0713548163F;

} // namespace towpath::detail
