#pragma once

#include <towpath/core/wire.hpp>
#include <towpath/experts/checkpoint/layout.hpp>
#include <towpath/experts/weights/source_row.hpp>

namespace towpath::detail::experts {

/// Some rows of one expert's tensor, and at least the first `columns` of each.
struct row_range {
  std::size_t expert;
  std::size_t top;
  std::size_t count;
  std::size_t columns;
};

/// The parts of the `source_row`s of a `row_range`. Each has the same share for every row, and is
/// empty if the format has no such part.
struct row_slab {
  byte_buffer values;
  std::vector<float> scales;
  std::vector<float> offsets;
  byte_buffer inner;
};

/// Where one matrix of each of some experts lies in a checkpoint. Its shapes have been checked.
struct matrix_source {
  matrix_layout layout;
  matrix_format format;
  /// Any number of rows can be read, from any one on.
  std::function<status(const row_range&, row_slab&)> read_rows;
  /// Empty if there are no biases.
  std::function<status(const row_range&, std::vector<float>&)> read_biases = {};
  /// If it is reordered, as for `source_row`.
  std::vector<std::uint32_t> order = {};
  /// All that it reads.
  std::vector<stored_tensor> tensors = {};

  using row_visitor = std::function<void(std::size_t output, const source_row&, float bias)>;

  /// Reads the first `rows` rows of an expert, and at least the first `columns` of each.
  status read(std::size_t expert, std::size_t rows, std::size_t columns,
              const row_visitor& visit) const;
};

/// The gate matrix if there is one, and then the up and down matrices.
using expert_source = std::vector<matrix_source>;

} // namespace towpath::detail::experts
