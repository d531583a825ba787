// Finds what a model's experts compute between their matrices.

#include <towpath/experts/checkpoint/config_keys.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

constexpr float no_limit = activation{}.limit;

struct named_function {
  std::string_view name;
  nonlinearity function;
  float alpha = 1;
};

/// By transformers' names. Its "gelu" is the exact function, which no kernel has.
constexpr auto named_functions = std::to_array<named_function>({
    {"silu", nonlinearity::swish},
    {"swish", nonlinearity::swish},
    {"quick_gelu", nonlinearity::swish, 1.702F},
    {"gelu_pytorch_tanh", nonlinearity::gelu_tanh},
    {"gelu_new", nonlinearity::gelu_tanh},
    {"gelu_fast", nonlinearity::gelu_tanh},
    {"relu", nonlinearity::relu},
    {"relu2", nonlinearity::relu_squared},
});

std::string function_name(const json& config, const activation_rule& rule) {
  const auto& given = value_in(config, rule.key);
  // DBRX has an object in the name's place.
  const auto& name = given.is_object() ? value_in(given, "name") : given;
  return name.is_null()     ? rule.usual
         : name.is_string() ? name.get<std::string>()
                            : name.type_name();
}

result<activation> named(const std::string& name) {
  const auto* found = std::ranges::find(named_functions, name, &named_function::name);
  if (found != named_functions.end())
    return activation{.alpha = found->alpha, .function = found->function};
  std::vector<std::string> known;
  known.reserve(named_functions.size());
  for (const auto& each : named_functions)
    known.emplace_back(each.name);
  return fail(errc::invalid_argument, "the activation {} is not supported; known: {}", quote(name),
              join(known));
}

/// Some engines would follow another name and some would not, so none is taken.
status check_is_silu(const std::string& name, const model_config& model) {
  // Step's checkpoints give this name to their clamped SiLU.
  if (name == "silu" || name == "swish" || (name == "swigluoai" && model.family == "step3p5"))
    return {};
  return fail(errc::invalid_argument, "the activation {} is not supported in {}; only silu is",
              quote(name), model.family);
}

result<float> positive(const json& value, const char* key, float absent) {
  if (!value.is_null() && !(value.is_number() && value > 1e-30 && value < 1e30))
    return fail(errc::invalid_argument, "\"{}\" must be a positive number", key);
  return value.is_null() ? absent : value.get<float>();
}

result<float> positive_in(const json& config, const char* key, float absent) {
  return positive(value_in(config, key), key, absent);
}

result<float> limit_from(const json& value, const char* key, float absent) {
  return text_in(value, "__float__") == "Infinity" ? no_limit : positive(value, key, absent);
}

status read_limits(const json& config, model_config& model) {
  const auto* key = value_in(config, "expert_swiglu_limit_list").is_null()
                        ? "swiglu_limits"
                        : "expert_swiglu_limit_list";
  const auto& list = value_in(config, key);
  if (list.empty())
    return {};
  if (!list.is_array() || list.size() <= model.layers.back())
    return fail(errc::invalid_argument, "\"{}\" must have an entry for each layer", key);
  model.limits.assign(model.layers.back() + 1, no_limit);
  for (const auto layer : model.layers)
    if (list[layer] != 0) {
      TOWPATH_TRY(limit, limit_from(list[layer], key, no_limit));
      model.limits[layer] = limit;
    }
  return {};
}

status check_undisputed(const json& config, const disputed_key& disputed) {
  if (disputed.key == nullptr)
    return {};
  const auto& given = value_in(config, disputed.key);
  if (std::all_of(given.begin(), given.end(),
                  [&](const json& each) { return each.is_null() || each == disputed.harmless; }))
    return {};
  return fail(errc::invalid_argument,
              "\"{}\" is supported only as {}, since vLLM applies it and transformers does not",
              disputed.key, disputed.harmless);
}

} // namespace

status read_activation(const json& config, const family& kind, model_config& model) {
  TOWPATH_CHECK(check_undisputed(config, kind.disputed));
  const auto name = function_name(config, kind.gate);
  const auto& given_limit = value_in(config, "swiglu_limit");
  switch (kind.gate.form) {
  case activation_form::named:
  case activation_form::ungated: {
    TOWPATH_TRY(gate, named(name));
    model.gate = gate;
    model.gate.gated = kind.gate.form == activation_form::named;
    return {};
  }
  case activation_form::gpt_oss: {
    TOWPATH_TRY(alpha, positive_in(config, "swiglu_alpha", 1.702F));
    TOWPATH_TRY(limit, limit_from(given_limit, "swiglu_limit", 7));
    model.gate = {alpha, limit, 1};
    return {};
  }
  case activation_form::clamped: {
    TOWPATH_TRY(limit, limit_from(given_limit, "swiglu_limit", 10));
    model.gate.limit = limit;
    break;
  }
  case activation_form::clamped_after:
    TOWPATH_CHECK(read_limits(config, model));
    break;
  case activation_form::softcapped: {
    TOWPATH_TRY(gate_cap, positive_in(config, "mlp_gate_softcap", 4));
    TOWPATH_TRY(up_cap, positive_in(config, "mlp_up_softcap", 25));
    model.gate = {
        .function = nonlinearity::softcapped_swish, .gate_cap = gate_cap, .up_cap = up_cap};
    break;
  }
  case activation_form::silu:
    break;
  }
  return check_is_silu(name, model);
}

activation model_config::activation_of(std::uint32_t layer) const {
  auto own = gate;
  if (layer < limits.size() && limits[layer] != no_limit) {
    own.limit = limits[layer];
    own.limit_after = true;
  }
  return own;
}

std::vector<float> model_config::activation_terms() const {
  std::vector terms{gate.alpha, gate.limit, gate.up_offset};
  // Those three were once all that there was, and stay all for the models that they describe.
  const activation simple{gate.alpha, gate.limit, gate.up_offset};
  if (std::ranges::all_of(layers, [&](auto layer) { return activation_of(layer) == simple; }))
    return terms;
  for (const auto layer : layers) {
    const auto own = activation_of(layer);
    terms.insert(terms.end(), {static_cast<float>(own.function), own.gated ? 1.0F : 0.0F, own.limit,
                               own.limit_after ? 1.0F : 0.0F, own.gate_cap, own.up_cap});
  }
  return terms;
}

} // namespace towpath::detail::experts
