#pragma once

#include <towpath/experts/checkpoint/quantisation.hpp>
#include <towpath/experts/kernels/kernel.hpp>

#include <array>
#include <optional>
#include <vector>

namespace towpath::detail::experts {

/// What config.json says about a model's experts.
struct model_config {
  /// The model_type of the language model, which may lie within a multimodal one.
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
  /// For families that clamp each layer in its own way: the limits, by the layer's number.
  std::vector<float> limits = {};
  /// The number that a decoder's first layer has, where an encoder's layers come before it.
  std::optional<std::uint32_t> first_decoder_layer = {};

  activation activation_of(std::uint32_t layer) const;

  /// All that shapes the activations, for the model's fingerprint. Hosts of all releases must agree
  /// on it, so it never changes for a model that has loaded before.
  std::vector<float> activation_terms() const;

  /// `changes` is empty, or a JSON object whose values replace the file's, both at its top and in
  /// the language model's own config.
  static result<model_config> parse(std::string_view text, std::string_view changes = {});
};

} // namespace towpath::detail::experts
