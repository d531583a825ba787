#pragma once

#include <towpath/experts/checkpoint/layout.hpp>

#include <array>
#include <span>
#include <string_view>

// What is known of each model_type. The tables themselves are in families.cpp.
namespace towpath::detail::experts {

enum class transposing {
  no,
  /// Floats are stored as [inputs, outputs].
  all,
  down_only,
  /// Checkpoints of both kinds exist, and only their shapes tell them apart.
  by_shape,
};

/// One way to name and arrange the tensors of a layer's experts.
struct spelling {
  /// `{}` stands for an expert's number. `gate` is empty if there is none, and equal to `up` if one
  /// tensor holds both.
  std::string_view gate;
  std::string_view up;
  std::string_view down;
  stacking stacked = stacking::none;
  transposing transposed = transposing::no;
  /// Whether the gate's and the up's rows take turns in their tensor.
  bool interleaved = false;
  bool has_biases = false;
};

/// Where a family's tensors lie below the language model. `{}` stands for the layer's number.
struct tensor_places {
  /// All but the first may be empty.
  std::array<std::string_view, 3> blocks;
  std::span<const spelling> spellings;
  /// For a decoder that follows an encoder.
  std::string_view decoder_block = {};
};

enum class layer_pattern {
  /// All from the first that is not dense.
  after_dense,
  /// The same, thinned by `moe_layer_freq`, which is a step or a flag for each layer.
  by_frequency,
  /// All except for `mlp_only_layers`.
  by_exception,
  /// The same, thinned by `decoder_sparse_step`.
  by_sparse_step,
  /// Those of `moe_layers_enum`, or else as `by_frequency`.
  by_enumeration,
  ernie,
  gemma,
  jamba,
  llama4,
  nemotron,
  nllb,
  switch_transformers,
};

/// Which of a family's layers have experts.
struct layer_rule {
  layer_pattern pattern = layer_pattern::after_dense;
  /// How many of the first layers are dense where the config does not say.
  std::uint32_t dense = 0;
  /// The key that says it, if the family has one.
  const char* dense_key = nullptr;
  /// Whether `mlp_layer_types`, where the config has it, overrides all the above.
  bool listed = false;
};

enum class activation_form {
  /// Any function that the config names.
  named,
  /// The same, with no gate.
  ungated,
  /// SiLU, whatever the config names.
  silu,
  /// SiLU of a gate that is clamped at `swiglu_limit`.
  clamped,
  /// SiLU, and then a clamp that each layer has for itself.
  clamped_after,
  /// gpt-oss's, with `swiglu_alpha`, `swiglu_limit` and one added to the ups.
  gpt_oss,
  softcapped,
};

struct activation_rule {
  activation_form form = activation_form::named;
  /// The key that names the function, and its default.
  const char* key = "hidden_act";
  const char* usual = "silu";
};

/// A key of the config that vLLM follows and transformers passes over. The two agree only while it
/// is absent or has this value, so any other is refused.
struct disputed_key {
  const char* key = nullptr;
  float harmless = 0;
};

/// The keys that hold a family's sizes. Where one is absent the usual names are tried, which is
/// safe because the tensors' shapes must agree.
struct size_keys {
  const char* intermediate = "moe_intermediate_size";
  const char* hidden = "hidden_size";
  const char* layers = "num_hidden_layers";
  /// A second key for the intermediate size, that must agree with the first.
  const char* decoder_intermediate = nullptr;
  /// A nested config that has the experts' keys.
  const char* nested = nullptr;
};

struct family {
  /// The model_types, with spaces between them.
  std::string_view types;
  layer_rule layers;
  size_keys sizes;
  activation_rule gate;
  tensor_places places;
  disputed_key disputed;
};

/// A model that holds a language model, whose config is nested in its own.
struct wrapper {
  std::string_view types;
  /// The language model's model_type. Empty if the nested config must say.
  std::string_view inner;
  /// Whether the nested config may name another.
  bool open = false;
  const char* key = "text_config";
};

/// What may come before a language model's tensors, in the order in which they are tried.
std::span<const std::string_view> tensor_prefixes();

/// Null if there is none.
const wrapper* wrapper_of(std::string_view type);

/// The error names the type, and says why no host serves it.
result<const family*> family_of(std::string_view type);

} // namespace towpath::detail::experts
