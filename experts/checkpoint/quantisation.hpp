#pragma once

#include <towpath/core/result.hpp>

#include <array>
#include <vector>

namespace towpath::detail::experts {

/// The toolkit whose conventions a checkpoint's tensors follow.
enum class quantisation_method {
  none,
  /// The FP8 and MXFP4 of transformers.
  fp8,
  compressed_tensors,
  /// The two differ in how they store zero points.
  gptq,
  gptq_v2,
  awq,
  modelopt,
  /// It is no fault in itself, since many leave the experts as they were.
  other,
};

/// The outputs and inputs that share a scale.
using block_size = std::array<std::size_t, 2>;

/// What config.json says about how the weights are stored. The tensors say the rest, since formats
/// may differ from one matrix to the next.
struct quantisation_config {
  /// For errors, such as "gptq marlin". Empty for none.
  std::string name;
  quantisation_method method = quantisation_method::none;
  std::vector<block_size> fp8_blocks;
  std::vector<block_size> integer_blocks;

  /// `config` is the JSON object that has "quantization_config".
  static result<quantisation_config> parse(std::string_view config);
};

} // namespace towpath::detail::experts
