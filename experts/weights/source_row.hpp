#pragma once

#include <towpath/core/dtype.hpp>
#include <towpath/experts/kernels/kernel.hpp>

#include <array>
#include <span>

namespace towpath::detail::experts {

constexpr const format_facts& facts(weight_format format) {
  return facts_of[static_cast<int>(format)];
}

/// Whether its weights are unsigned codes, and no floats.
constexpr bool has_codes(weight_format format) {
  return format >= weight_format::mxfp4;
}

/// For `f32`, `f16` and `bf16`.
constexpr dtype dtype_of(weight_format format) {
  return format == weight_format::f32   ? dtype::f32
         : format == weight_format::f16 ? dtype::f16
                                        : dtype::bf16;
}

/// What gives the values or the codes of one group of one output their meaning.
struct group_scaling {
  /// Those that are kept apart. `offset` is the zero point of `q8` and `q4`.
  float scale = 1;
  float offset = 0;
  /// The group's own bytes.
  std::array<std::uint8_t, 2> inner{};
};

/// Turns `into.size()` codes of a group, from its input `first` on, into weights. This defines the
/// formats that have codes.
void widen_codes(weight_format format, const group_scaling& by, const std::uint8_t* codes,
                 std::size_t first, std::span<float> into);

/// One output's weights, with the values that a checkpoint has.
struct source_row {
  weight_format format;
  std::size_t inputs;
  /// Floats as they are stored, or a byte for each code.
  const std::byte* values;
  /// One of each for every `groups_per_scale` groups, as far as the format has them.
  const float* scales = nullptr;
  const float* offsets = nullptr;
  std::size_t groups_per_scale = 1;
  /// The `inner_scales` of each group.
  const std::byte* inner = nullptr;
  /// Null, or the input that each value belongs to.
  const std::uint32_t* order = nullptr;

  group_scaling scaling_of(std::size_t group) const;

  /// The weights of the first `into.size()` inputs.
  void widen(std::span<float> into) const;
};

} // namespace towpath::detail::experts
