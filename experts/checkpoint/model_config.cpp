#include <towpath/experts/checkpoint/model_config.hpp>

#include <towpath/core/text.hpp>
#include <towpath/experts/checkpoint/config_keys.hpp>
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

/// LongCat's checkpoints on the hub name only their class.
std::string type_of(const json& config) {
  const auto type = text_in(config, "model_type");
  const auto& classes = value_in(config, "architectures");
  return type.empty() && classes == json::array({"LongcatFlashForCausalLM"}) ? "longcat_flash"
                                                                             : type;
}

/// The config of the language model, with its own "model_type".
result<json> language_config(const json& whole) {
  const auto* config = &whole;
  auto type = type_of(whole);
  while (const auto* outer = wrapper_of(type)) {
    const auto* key = value_in(*config, "llm_config").is_object() ? "llm_config" : outer->key;
    const auto& inner = value_in(*config, key);
    // Some of these types also come with all their keys at the top.
    if (inner.is_object())
      config = &inner;
    else if (outer->open)
      return fail(errc::invalid_argument, "the model_type {} needs a \"{}\"", quote(type), key);
    const auto named = text_in(inner, "model_type");
    type = outer->open && !named.empty() ? named : outer->inner;
  }
  json found = *config;
  found["model_type"] = type;
  return found;
}

status read_sizes(const json& config, const size_keys& keys, model_config& model) {
  const auto counts = {"n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"};
  if (std::ranges::all_of(counts, [&](auto key) { return value_in(config, key).is_null(); }))
    return fail(errc::invalid_argument,
                R"("num_experts" is missing, under its other names too, so this {} has no experts)",
                model.family);
  TOWPATH_TRY(experts, count_in(config, counts, 1, max_experts));
  TOWPATH_TRY(hidden, count_in(config, {keys.hidden, "hidden_size"}, 1, max_width));
  // Inkling's own configs give the dense layers another key, and the usual one to the experts.
  const bool renamed = model.family == "inkling_text" && config.contains("dense_intermediate_size");
  TOWPATH_TRY(middle, count_in(config,
                               {renamed ? "intermediate_size" : keys.intermediate,
                                "moe_intermediate_size", "intermediate_size"},
                               1, max_width));
  if (keys.decoder_intermediate != nullptr && value_in(config, keys.decoder_intermediate) != middle)
    return fail(errc::invalid_argument,
                R"("{}" must equal "{}", since a host's experts all have one size)",
                keys.decoder_intermediate, keys.intermediate);
  model.hidden = hidden;
  model.intermediate = middle;
  model.experts_per_layer = experts;
  return {};
}

result<model_config> read_config(json whole, const json& changes) {
  whole.update(changes);
  TOWPATH_TRY(config, language_config(whole));
  model_config model{.family = text_in(config, "model_type"),
                     .weights_file = text_in(whole, "transformers_weights")};
  TOWPATH_TRY(kind, family_of(model.family));
  config.update(changes);
  if (kind->sizes.nested != nullptr)
    if (const json nested = value_in(config, kind->sizes.nested); nested.is_object())
      config.update(nested);
  TOWPATH_CHECK(read_sizes(config, kind->sizes, model));
  TOWPATH_CHECK(read_layers(config, *kind, model));
  TOWPATH_CHECK(read_activation(config, *kind, model));
  // As in transformers, the language model's own quantisation counts if the whole has none.
  if (const auto& own = value_in(config, "quantization_config");
      !own.is_null() && value_in(whole, "quantization_config").is_null())
    whole["quantization_config"] = own;
  TOWPATH_TRY(quantisation, quantisation_config::parse(whole.dump()));
  model.quantisation = std::move(quantisation);
  return model;
}

} // namespace

result<model_config> model_config::parse(std::string_view text, std::string_view changes) {
  TOWPATH_TRY(config, parse_object(with_floats_tagged(text), "config.json"));
  TOWPATH_TRY(changed, parse_object(with_floats_tagged(changes.empty() ? "{}" : changes),
                                    "the changes to config.json"));
  auto model = read_config(std::move(config), changed);
  return model ? model : about("config.json", model.error());
}

} // namespace towpath::detail::experts
