#pragma once

#include <towpath/core/result.hpp>

#include <array>

namespace towpath::detail::experts {

/// What config.json says about how the weights are stored.
struct quantisation_config {
  /// Such as "gptq". Empty for none.
  std::string name;
  /// The outputs and inputs that share an FP8 scale.
  std::array<std::uint32_t, 2> fp8_block{128, 128};

  /// `config` is the JSON object that has "quantization_config".
  static result<quantisation_config> parse(std::string_view config);
};

} // namespace towpath::detail::experts
