#pragma once

#include <towpath/experts/checkpoint/quantisation.hpp>
#include <towpath/experts/kernels/kernel.hpp>

#include <array>
#include <vector>

namespace towpath::detail::experts {

/// What config.json says about a model's experts.
struct model_config {
  std::string family;
  std::uint32_t hidden = 0;
  std::uint32_t intermediate = 0;
  std::uint32_t experts_per_layer = 0;
  /// Those that have experts.
  std::vector<std::uint32_t> layers;
  activation gate;
  quantisation_config quantisation;
  /// The file to take instead of model.safetensors or its index. It may be empty.
  std::string weights_file;

  /// Its gate and up rows take turns, it has biases, and its floats are stored transposed.
  bool is_gpt_oss() const { return family == "gpt_oss"; }

  activation activation_of(std::uint32_t /*layer*/) const { return gate; }

  /// All that shapes the activations, for the model's fingerprint. Hosts of all releases must agree
  /// on it, so it never changes for a model that has loaded before.
  std::vector<float> activation_terms() const { return {gate.alpha, gate.limit, gate.up_offset}; }

  /// `changes` is empty, or a JSON object whose values replace the file's.
  static result<model_config> parse(std::string_view text, std::string_view changes = {});
};

} // namespace towpath::detail::experts
