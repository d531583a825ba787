#pragma once

#include <towpath/core/os/mapping.hpp>
#include <towpath/experts/kernels/kernel.hpp>

#include <compare>
#include <memory>
#include <optional>

namespace towpath::detail::experts {

struct gpu_expert;

struct expert_id {
  std::uint32_t layer = 0;
  std::uint32_t index = 0;

  auto operator<=>(const expert_id&) const = default;
};

/// How a matrix is kept in memory.
struct matrix_format {
  weight_format format = weight_format::f32;
  std::size_t groups_per_scale = 1;

  bool operator==(const matrix_format&) const = default;
};

/// An expert's sizes and formats. A model's experts differ only in their formats and in the
/// constants of their activation.
struct expert_shape {
  std::uint32_t hidden = 0;
  std::uint32_t intermediate = 0;
  activation gate;
  weight_format format = weight_format::f32;
  std::size_t groups_per_scale = 1;
  bool has_bias = false;
  /// The down matrix's, where `format` is only that of the gate and up matrices.
  std::optional<matrix_format> down = {};
  /// Whether the model has matrices of several formats.
  bool mixed = false;

  /// What one takes in memory.
  std::size_t bytes() const;
};

/// One expert's packed weights, which never change once they are filled in.
struct expert {
  /// All zeros, in huge pages where there are any, and spread over the NUMA nodes that we run on.
  static result<std::shared_ptr<expert>> create(const expert_shape& shape);

  /// The output of `gate_up` that holds a row of the gate matrix, or of the up matrix. With no
  /// gate, each row is the output of its own number.
  static std::size_t output_of(std::size_t row, bool up) {
    return row / group_inputs * band_outputs + row % group_inputs + (up ? group_inputs : 0);
  }

  packed_matrix gate_up;
  packed_matrix down;
  activation gate;
  /// Of its values in the checkpoint, before any quantising.
  std::uint64_t fingerprint = 0;
  mapping memory;
  /// For the cuda kernel, instead of all the above but the fingerprint.
  std::shared_ptr<const gpu_expert> on_gpu;
  /// The `bytes` of its shape.
  std::size_t bytes = 0;
};

using expert_ptr = std::shared_ptr<const expert>;

} // namespace towpath::detail::experts
