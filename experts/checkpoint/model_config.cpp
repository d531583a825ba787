#include <towpath/experts/checkpoint/model_config.hpp>

#include <towpath/core/text.hpp>
#include <towpath/experts/checkpoint/json.hpp>
#include <towpath/experts/limits.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

/// Python writes NaN and Infinity, which are no JSON. This spells them as transformers 5 does.
std::string with_floats_tagged(std::string_view text) {
  std::string tagged;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size();) {
    constexpr std::array<std::string_view, 3> words{"NaN", "Infinity", "-Infinity"};
    const auto* word = std::ranges::find_if(
        words, [&](auto each) { return !in_string && text.substr(at).starts_with(each); });
    if (word != words.end()) {
      tagged += fmt::format(R"({{"__float__":"{}"}})", *word);
      at += word->size();
      continue;
    }
    in_string = in_string != (text[at] == '"');
    const std::size_t length = text[at] == '\\' ? 2 : 1;
    tagged += text.substr(at, length);
    at += length;
  }
  return tagged;
}

/// The first of `keys` that is there, or else `absent`.
result<std::uint32_t> count_in(const json& config, std::initializer_list<const char*> keys,
                               std::uint32_t least, std::uint32_t most,
                               std::optional<std::uint32_t> absent = std::nullopt) {
  for (const auto* key : keys) {
    const auto found = config.find(key);
    if (found == config.end() || found->is_null())
      continue;
    if (!found->is_number_unsigned() || *found < least || *found > most)
      return fail(errc::invalid_argument, "\"{}\" must be a whole number from {} to {}", key, least,
                  most);
    return found->get<std::uint32_t>();
  }
  if (!absent)
    return fail(errc::invalid_argument, "\"{}\" is missing", *keys.begin());
  return *absent;
}

result<float> positive_in(json& config, const char* key, float absent) {
  const auto& value = config[key];
  if (!value.is_null() && !(value.is_number() && value > 0 && value < 1e30))
    return fail(errc::invalid_argument, "\"{}\" must be a positive number", key);
  return value.is_null() ? absent : value.get<float>();
}

/// A key counts only in the families whose code in transformers reads it.
status read_layers(json& config, model_config& model) {
  TOWPATH_TRY(layers, count_in(config, {"num_hidden_layers"}, 1, max_layers));
  const bool is_deepseek = model.family == "deepseek_v3";
  if (!is_deepseek)
    config.erase("first_k_dense_replace");
  if (!model.family.starts_with("qwen")) {
    config.erase("decoder_sparse_step");
    config.erase("mlp_only_layers");
  }
  constexpr std::uint32_t deepseek_default = 3;
  TOWPATH_TRY(first, count_in(config, {"first_k_dense_replace"}, 0, max_layers,
                              is_deepseek && layers > deepseek_default ? deepseek_default : 0));
  TOWPATH_TRY(step, count_in(config, {"decoder_sparse_step"}, 1, max_layers, 1));
  const auto& dense = config["mlp_only_layers"];
  for (auto layer = first; layer < layers; ++layer)
    if ((layer + 1) % step == 0 && std::find(dense.begin(), dense.end(), layer) == dense.end())
      model.layers.push_back(layer);
  if (model.layers.empty() || model.layers.size() * model.experts_per_layer > max_experts)
    return fail(errc::invalid_argument, "the model has {} experts; it must have from 1 to {}",
                model.layers.size() * model.experts_per_layer, max_experts);
  return {};
}

status read_activation(json& config, model_config& model) {
  if (model.is_gpt_oss()) {
    TOWPATH_TRY(alpha, positive_in(config, "swiglu_alpha", 1.702F));
    const bool unlimited = text_in(config["swiglu_limit"], "__float__") == "Infinity";
    TOWPATH_TRY(limit, unlimited ? result<float>{activation{}.limit}
                                 : positive_in(config, "swiglu_limit", 7));
    model.gate = {alpha, limit, 1};
  } else if (const auto& name = config["hidden_act"];
             !name.is_null() && name != "silu" && name != "swish") {
    return fail(errc::invalid_argument, "the activation {} is not supported; only silu is",
                quote(name.is_string() ? name.get<std::string>() : name.type_name()));
  }
  return {};
}

result<model_config> read_config(json& config) {
  const std::vector<std::string> families{"deepseek_v3", "gpt_oss",   "granitemoe", "mixtral",
                                          "olmoe",       "qwen2_moe", "qwen3_moe"};
  model_config model{.family = text_in(config, "model_type"),
                     .weights_file = text_in(config, "transformers_weights")};
  if (std::ranges::count(families, model.family) == 0)
    return fail(errc::invalid_argument,
                "the model_type {} is no known family of experts; known: {}", quote(model.family),
                join(families));
  TOWPATH_TRY(hidden, count_in(config, {"hidden_size"}, 1, max_width));
  if (model.family != "deepseek_v3" && !model.family.starts_with("qwen") &&
      config.contains("intermediate_size"))
    config.erase("moe_intermediate_size");
  TOWPATH_TRY(middle,
              count_in(config, {"moe_intermediate_size", "intermediate_size"}, 1, max_width));
  TOWPATH_TRY(experts, count_in(config, {"n_routed_experts", "num_experts", "num_local_experts"}, 1,
                                max_experts));
  model.hidden = hidden;
  model.intermediate = middle;
  model.experts_per_layer = experts;
  TOWPATH_CHECK(read_layers(config, model));
  TOWPATH_CHECK(read_activation(config, model));
  TOWPATH_TRY(quantisation, quantisation_config::parse(config.dump()));
  model.quantisation = std::move(quantisation);
  return model;
}

} // namespace

result<model_config> model_config::parse(std::string_view text, std::string_view changes) {
  TOWPATH_TRY(config, parse_object(with_floats_tagged(text), "config.json"));
  if (!changes.empty()) {
    TOWPATH_TRY(changed, parse_object(with_floats_tagged(changes), "the changes to config.json"));
    config.update(changed);
  }
  auto model = read_config(config);
  return model ? model : about("config.json", model.error());
}

} // namespace towpath::detail::experts
