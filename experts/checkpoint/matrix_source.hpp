#pragma once

#include <towpath/experts/checkpoint/layout.hpp>
#include <towpath/experts/weights/packing.hpp>

namespace towpath::detail::experts {

/// Where one matrix of each of some experts lies in a checkpoint. Its shapes have been checked.
struct matrix_source : matrix_layout {
  stored_tensor values;
  std::optional<stored_tensor> scales;
  std::optional<stored_tensor> bias;
  weight_format format = weight_format::f32;
  /// The rows and inputs that share a scale. The second is a multiple of `group_inputs`.
  std::array<std::uint32_t, 2> fp8_block{};

  matrix_format in_memory() const {
    return {format, format == weight_format::fp8 ? fp8_block[1] / group_inputs : 1};
  }

  using row_visitor = std::function<void(std::size_t output, const source_row&, float bias)>;

  /// Reads the first `rows` rows of an expert, and at least the first `columns` of each.
  status read(std::size_t expert, std::size_t rows, std::size_t columns,
              const row_visitor& visit) const;
};

/// The gate matrix if there is one, and then the up and down matrices.
using expert_source = std::vector<matrix_source>;

result<expert_source> locate(const tensor_directory& tensors, const model_config& model,
                             expert_id id);

} // namespace towpath::detail::experts
