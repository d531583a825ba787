#pragma once

#include <towpath/experts/host/engine.hpp>

// Experts on this process's first GPU. Activations are rounded to bfloat16, and sums are in FP32.
namespace towpath::detail::experts {

/// A copy of bfloat16 weights on the GPU, which holds none of the CPU's memory.
result<expert_ptr> move_to_gpu(const expert_shape& shape, const expert& packed);

/// As `engine::run`.
status run_on_gpu(const expert_shape& shape, dtype type, std::span<const std::byte* const> tokens,
                  std::vector<row_order> rows);

} // namespace towpath::detail::experts
