#pragma once

#include <towpath/experts/checkpoint/model_config.hpp>
#include <towpath/experts/checkpoint/safetensors.hpp>
#include <towpath/experts/weights/expert.hpp>

namespace towpath::detail::experts {

/// How a tensor holds a layer's experts.
enum class stacking {
  /// Each has a tensor of its own.
  none,
  /// Along a first axis of their own.
  axis,
  /// One after another, in a tensor of two axes.
  flat,
};

/// Where a family keeps one of an expert's matrices, whatever its values are stored as.
struct matrix_layout {
  /// That of the tensor, when it holds floats. The names of quantised forms derive from it.
  std::string name;
  /// The name of its biases, which are stacked as it is. Empty for none.
  std::string bias_name = {};
  std::size_t outputs = 0;
  std::size_t inputs = 0;
  /// The tensor has this many rows for each of its experts, and ours are every `step` from `first`.
  std::size_t stored_rows = 0;
  std::size_t first = 0;
  std::size_t step = 1;
  stacking stacked = stacking::none;
  /// Whether floats are stored as [inputs, rows].
  bool transposed = false;
};

/// The gate matrix if there is one, and then the up and down matrices.
result<std::vector<matrix_layout>> layout_of(const tensor_directory& tensors,
                                             const model_config& model, expert_id id);

/// False only for names that no family gives to a tensor of a routed expert.
bool may_be_of_an_expert(std::string_view name);

} // namespace towpath::detail::experts
