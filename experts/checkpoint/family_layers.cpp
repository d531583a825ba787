// Finds the layers that have experts. A key counts only in the families whose own code reads it.

#include <towpath/experts/checkpoint/config_keys.hpp>

#include <towpath/experts/limits.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

using layer_list = std::vector<std::uint32_t>;

template <class Test>
layer_list layers_where(std::uint32_t count, Test has_experts) {
  layer_list found;
  for (std::uint32_t layer = 0; layer < count; ++layer)
    if (has_experts(layer))
      found.push_back(layer);
  return found;
}

bool has(const json& list, std::uint32_t layer) {
  return std::find(list.begin(), list.end(), layer) != list.end();
}

/// The list may be longer, since some also cover the layers that predict further tokens.
status check_covers(const json& config, const char* key, std::uint32_t count) {
  if (const auto& list = value_in(config, key); !list.is_array() || list.size() < count)
    return fail(errc::invalid_argument, "\"{}\" must have an entry for each of the {} layers", key,
                count);
  return {};
}

result<layer_list> from_layer_types(const json& config, std::uint32_t count) {
  TOWPATH_CHECK(check_covers(config, "mlp_layer_types", count));
  const auto& types = config["mlp_layer_types"];
  if (!std::all_of(types.begin(), types.begin() + count,
                   [](const json& each) { return each == "sparse" || each == "dense"; }))
    return fail(errc::invalid_argument, R"("mlp_layer_types" may have only "sparse" and "dense")");
  return layers_where(count, [&](auto layer) { return types[layer] == "sparse"; });
}

result<layer_list> from_frequency(const json& config, std::uint32_t count, std::uint32_t first) {
  if (const auto& flags = value_in(config, "moe_layer_freq"); flags.is_array()) {
    TOWPATH_CHECK(check_covers(config, "moe_layer_freq", count));
    return layers_where(count, [&](auto layer) {
      return layer >= first && flags[layer] != 0 && flags[layer] != false;
    });
  }
  TOWPATH_TRY(step, count_in(config, {"moe_layer_freq"}, 1, max_layers, 1));
  return layers_where(count, [&](auto layer) { return layer >= first && layer % step == 0; });
}

layer_list from_exceptions(const json& config, std::uint32_t count, std::uint32_t dense,
                           std::uint32_t step) {
  const auto& only_mlp = value_in(config, "mlp_only_layers");
  return layers_where(count, [&](auto layer) {
    return (layer + 1) % step == 0 && (only_mlp.is_null() ? layer >= dense : !has(only_mlp, layer));
  });
}

result<layer_list> from_enumeration(const json& config, std::uint32_t count, std::uint32_t dense) {
  const auto& given = value_in(config, "moe_layers_enum");
  if (given.is_null())
    return from_frequency(config, count, value_in(config, "moe_layer_freq").is_null() ? dense : 0);
  std::vector<std::string> words;
  for (const auto& each : given)
    for (const auto& word : split(each.is_string() ? each.get<std::string>() : each.dump(), ','))
      words.emplace_back(trim(word));
  std::ranges::sort(words);
  return layers_where(
      count, [&](auto layer) { return std::ranges::binary_search(words, std::to_string(layer)); });
}

result<layer_list> of_ernie(const json& config, std::uint32_t count) {
  TOWPATH_TRY(first, count_in(config, {"moe_layer_start_index"}, 0, max_layers, 1));
  TOWPATH_TRY(last, value_in(config, "moe_layer_end_index") == -1
                        ? result<std::uint32_t>{count}
                        : count_in(config, {"moe_layer_end_index"}, 0, max_layers, count));
  TOWPATH_TRY(step, count_in(config, {"moe_layer_interval"}, 1, max_layers, 1));
  return layers_where(count, [&](auto layer) {
    return (layer + 1) % step == 0 && layer >= first && layer <= last;
  });
}

result<layer_list> of_jamba(const json& config, std::uint32_t count, std::uint32_t experts) {
  TOWPATH_TRY(period, count_in(config, {"expert_layer_period"}, 1, max_layers, 2));
  TOWPATH_TRY(offset, count_in(config, {"expert_layer_offset"}, 0, max_layers, 1));
  return layers_where(count, [&](auto layer) { return experts > 1 && layer % period == offset; });
}

result<layer_list> of_llama4(const json& config, std::uint32_t count) {
  TOWPATH_TRY(step, count_in(config, {"interleave_moe_layer_step"}, 1, max_layers, 1));
  const auto& given = value_in(config, "moe_layers");
  return layers_where(count, [&](auto layer) {
    return given.is_null() ? (layer + 1) % step == 0 : has(given, layer);
  });
}

/// Its layers are counted by the list of their types, or by a pattern with a letter for each.
result<layer_list> of_nemotron(const json& config) {
  const auto& types = value_in(config, "layer_types").is_array()
                          ? config["layer_types"]
                          : value_in(config, "layers_block_type");
  const auto pattern = text_in(config, "hybrid_override_pattern");
  const auto count = types.is_array() ? types.size() : pattern.size();
  if (count == 0 || count > max_layers)
    return fail(errc::invalid_argument,
                R"("layers_block_type" or "hybrid_override_pattern" must have from 1 to {} layers)",
                max_layers);
  return layers_where(static_cast<std::uint32_t>(count), [&](auto layer) {
    return types.is_array() ? types[layer] == "moe" : pattern[layer] == 'E';
  });
}

/// The layers of an encoder or of a decoder, counted from its own first.
result<layer_list> of_stack(const json& config, layer_pattern pattern, std::string_view stack,
                            std::uint32_t count) {
  const auto step_key = fmt::format("{}_sparse_step", stack);
  if (pattern == layer_pattern::nllb) {
    TOWPATH_TRY(step, count_in(config, {step_key.c_str()}, 0, max_layers, 4));
    return layers_where(count, [&](auto layer) { return step != 0 && (layer + 1) % step == 0; });
  }
  const auto sparse_key = fmt::format("num_sparse_{}_layers", stack);
  TOWPATH_TRY(sparse, count_in(config, {sparse_key.c_str()}, 0, max_layers, 3));
  TOWPATH_TRY(step,
              count_in(config, {step_key.c_str()}, 0, max_layers, count / std::max(sparse, 1U)));
  return layers_where(count,
                      [&](auto layer) { return step == 1 || (step != 0 && layer % step == 1); });
}

result<layer_list> of_two_stacks(const json& config, layer_pattern pattern, std::uint32_t count) {
  const auto* key = pattern == layer_pattern::nllb ? "decoder_layers" : "num_decoder_layers";
  // Null means as many as the encoder has.
  TOWPATH_TRY(decoders, count_in(config, {key}, 0, max_layers,
                                 config.contains(key) ? std::optional{count} : std::nullopt));
  if (count + decoders > max_layers)
    return fail(errc::invalid_argument, "the model may have at most {} layers", max_layers);
  TOWPATH_TRY(layers, of_stack(config, pattern, "encoder", count));
  TOWPATH_TRY(later, of_stack(config, pattern, "decoder", decoders));
  for (const auto layer : later)
    layers.push_back(count + layer);
  return std::move(layers);
}

result<std::uint32_t> dense_layers(const json& config, const layer_rule& rule,
                                   std::uint32_t count) {
  // A small model that leaves the key out is taken to have experts everywhere, and not nowhere.
  const auto usual = count > rule.dense ? rule.dense : 0;
  return rule.dense_key == nullptr ? usual
                                   : count_in(config, {rule.dense_key}, 0, max_layers, usual);
}

result<layer_list> find_layers(const json& config, const family& kind, model_config& model) {
  const auto& rule = kind.layers;
  if (rule.pattern == layer_pattern::nemotron)
    return of_nemotron(config);
  TOWPATH_TRY(count, count_in(config, {kind.sizes.layers, "num_hidden_layers"}, 1, max_layers));
  if (rule.listed && !value_in(config, "mlp_layer_types").is_null())
    return from_layer_types(config, count);
  TOWPATH_TRY(dense, dense_layers(config, rule, count));
  switch (rule.pattern) {
  case layer_pattern::by_frequency:
    return from_frequency(config, count, dense);
  case layer_pattern::by_exception:
    return from_exceptions(config, count, dense, 1);
  case layer_pattern::by_sparse_step: {
    TOWPATH_TRY(step, count_in(config, {"decoder_sparse_step"}, 1, max_layers, 1));
    return from_exceptions(config, count, dense, step);
  }
  case layer_pattern::by_enumeration:
    return from_enumeration(config, count, dense);
  case layer_pattern::ernie:
    return of_ernie(config, count);
  case layer_pattern::jamba:
    return of_jamba(config, count, model.experts_per_layer);
  case layer_pattern::llama4:
    return of_llama4(config, count);
  case layer_pattern::nllb:
  case layer_pattern::switch_transformers:
    model.first_decoder_layer = count;
    return of_two_stacks(config, rule.pattern, count);
  case layer_pattern::gemma:
    return layers_where(count, [&](auto) { return value_in(config, "enable_moe_block") == true; });
  default:
    return layers_where(count, [&](auto layer) { return layer >= dense; });
  }
}

} // namespace

status read_layers(const json& config, const family& kind, model_config& model) {
  TOWPATH_TRY(layers, find_layers(config, kind, model));
  model.layers = std::move(layers);
  if (model.layers.empty() || model.layers.size() * model.experts_per_layer > max_experts)
    return fail(errc::invalid_argument, "the model has {} experts; it must have from 1 to {}",
                model.layers.size() * model.experts_per_layer, max_experts);
  return {};
}

} // namespace towpath::detail::experts
