#pragma once

#include <towpath/experts/kernels/kernel.hpp>

#include <array>
#include <span>
#include <string_view>

namespace towpath::detail::experts {

inline constexpr std::array all_weight_formats{
    weight_format::f32,   weight_format::f16,  weight_format::bf16, weight_format::fp8,
    weight_format::mxfp4, weight_format::int8, weight_format::int4};

std::string_view to_string(weight_format format);

/// One output's weights as a checkpoint has them.
struct source_row {
  weight_format format;
  std::size_t inputs;
  const std::byte* values;
  /// For fp8 a float for each `groups_per_scale` groups, and for mxfp4 a byte for each group.
  const std::byte* scales = nullptr;
  std::size_t groups_per_scale = 1;

  void widen(std::span<float> into) const;
};

/// Without its scales and its bias.
std::size_t data_bytes(const packed_matrix& matrix);
std::size_t scale_count(const packed_matrix& matrix);

/// Into a matrix that starts as zeros, and has the row's format or a quantised one.
void pack_row(const packed_matrix& matrix, std::size_t output, const source_row& row);

float weight_at(const packed_matrix& matrix, std::size_t output, std::size_t input);

} // namespace towpath::detail::experts
