#pragma once

#include <towpath/core/os/mapping.hpp>
#include <towpath/experts/kernels/kernel.hpp>

#include <array>
#include <compare>
#include <memory>

namespace towpath::detail::experts {

struct gpu_expert;

struct expert_id {
  std::uint32_t layer = 0;
  std::uint32_t index = 0;

  auto operator<=>(const expert_id&) const = default;
};

/// An expert's sizes and formats. A model's experts differ only in their formats and in the
/// constants of their activation.
struct expert_shape {
  std::uint32_t hidden = 0;
  std::uint32_t intermediate = 0;
  activation gate;
  /// Of the gate matrix, which counts only if there is one, and of the up and down matrices.
  std::array<matrix_format, 3> formats;
  bool has_bias = false;
  /// Whether the model has matrices of several formats.
  bool mixed = false;

  /// What one takes in memory.
  std::size_t bytes() const;
};

/// One expert's packed weights, which never change once they are filled in.
struct expert {
  /// All zeros, in huge pages where there are any, and spread over the NUMA nodes that we run on.
  static result<std::shared_ptr<expert>> create(const expert_shape& shape);

  /// With no gate, the first has no bands.
  packed_matrix gate_proj;
  packed_matrix up_proj;
  packed_matrix down_proj;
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
