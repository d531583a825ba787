#pragma once

#include <towpath/experts/weights/source_row.hpp>

#include <string_view>

namespace towpath::detail::experts {

inline constexpr auto all_weight_formats = [] {
  std::array<weight_format, std::size(facts_of)> all{};
  for (std::size_t at = 0; at < all.size(); ++at)
    all[at] = static_cast<weight_format>(at);
  return all;
}();

constexpr std::string_view to_string(weight_format format) {
  return facts(format).name;
}

/// With all of its sizes, and no memory yet.
packed_matrix matrix_of(const matrix_format& format, std::size_t outputs, std::size_t inputs);

/// Of `data` and of `scales`.
std::size_t data_bytes(const packed_matrix& matrix);
std::size_t scale_bytes(const packed_matrix& matrix);

/// Into a matrix that starts as zeros, and has the row's format, or else `int8` or `int4`.
void pack_row(const packed_matrix& matrix, std::size_t output, const source_row& row);

/// `input` is a place in the matrix's own order.
float weight_at(const packed_matrix& matrix, std::size_t output, std::size_t input);

} // namespace towpath::detail::experts
