#include <towpath/experts/checkpoint/gguf_model.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/checkpoint/gguf_blocks.hpp>
#include <towpath/experts/limits.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

constexpr std::uint32_t max_parts = 4096;

/// A file does not say what its experts compute, so that goes by its architecture.
struct architecture {
  std::string_view name;
  activation gate = {};
  /// Whether the metadata says which layers have experts.
  bool has_regular_layers = true;
};

constexpr auto architectures = std::to_array<architecture>(
    {{"afmoe"},
     {"bailingmoe"},
     {"bailingmoe2"},
     {"cohere2moe"},
     {"dbrx"},
     {"deepseek"},
     {"deepseek2"},
     {"deepseek2-ocr"},
     {"deepseek32"},
     {"deepseek4"},
     {"dots1"},
     {"ernie4_5-moe"},
     {"exaone-moe"},
     {"gemma4", {.function = nonlinearity::gelu_tanh}},
     {"glm-dsa"},
     {"glm4moe"},
     {"gpt-oss", {1.702F, 7, 1}},
     {"granitehybrid"},
     {"granitemoe"},
     {"hunyuan-moe"},
     {"jamba", {}, false},
     {"kimi-linear"},
     {"lfm2moe"},
     {"llama"},
     {"llama4"},
     {"mimo2", {}, false},
     {"minimax-01"},
     {"minimax-m2"},
     {"minimax-m3", {1.702F, 7, 1}},
     {"mistral4"},
     {"nemotron_h_moe", {.gated = false, .function = nonlinearity::relu_squared}, false},
     {"olmoe"},
     {"phimoe"},
     {"qwen2moe"},
     {"qwen35moe"},
     {"qwen3moe"},
     {"qwen3next"},
     {"qwen3vlmoe"},
     {"step35", {}, false}});

} // namespace

result<gguf_model> gguf_model::open(const file_opener& open_file) {
  TOWPATH_TRY(file, open_file(gguf_part(1)));
  TOWPATH_TRY(header, gguf_header::read(file));
  gguf_model made;
  made.name_ = file.name;
  made.header_ = std::move(header);
  TOWPATH_CHECK(made.read_other_parts(open_file));
  if (const auto read = made.read_config(); !read)
    return about(file.name, read.error());
  return made;
}

status gguf_model::read_other_parts(const file_opener& open_file) {
  const auto number_in = [](gguf_header& header, const char* key) {
    return header.numbers[key].empty() ? 0 : header.numbers[key][0];
  };
  const auto parts = number_in(header_, "split.count");
  if (!(parts <= max_parts) || number_in(header_, "split.no") != 0)
    return fail(errc::invalid_argument, "{} is not the first part of a model that has at most {}",
                name_, max_parts);
  std::vector<std::string> missing;
  for (std::uint32_t number = 2; number <= parts; ++number) {
    const auto file = open_file(gguf_part(number));
    if (!file && file.error().code != errc::not_found)
      return file.error();
    if (!file) {
      missing.push_back(std::to_string(number));
      whole_ = fail(errc::not_found, "{} lacks its parts {} of {}", name_, join(missing), parts);
      continue;
    }
    TOWPATH_TRY(part, gguf_header::read(*file));
    header_.tensors.merge(part.tensors);
    if (number_in(part, "split.no") != number - 1 || number_in(part, "split.count") != parts ||
        !part.tensors.empty())
      return fail(errc::invalid_argument, "{} is not part {} of {} of this model", file->name,
                  number, parts);
  }
  return {};
}

result<std::uint32_t> gguf_model::count(const std::string& key, std::uint32_t least,
                                        std::uint32_t most,
                                        std::optional<std::uint32_t> absent) const {
  const auto full = config_.family + '.' + key;
  const auto found = header_.numbers.find(full);
  if (found == header_.numbers.end() || found->second.empty())
    return absent ? result<std::uint32_t>{*absent}
                  : fail(errc::invalid_argument, "its metadata has no {}", full);
  const auto value = std::ranges::max(found->second);
  if (value >= least && value <= most)
    return static_cast<std::uint32_t>(value);
  return fail(errc::invalid_argument, "its {} must be a whole number from {} to {}", full, least,
              most);
}

const stored_tensor* gguf_model::find(std::uint32_t layer, std::string_view name) const {
  const auto found = header_.tensors.find(fmt::format("blk.{}.{}", layer, name));
  return found == header_.tensors.end() ? nullptr : &found->second;
}

status gguf_model::read_config() {
  config_.family = header_.texts["general.architecture"];
  if (header_.texts["general.type"] == "adapter")
    return fail(errc::invalid_argument, "it is an adapter, and no model");
  const auto* known = std::ranges::find(architectures, config_.family, &architecture::name);
  if (known == architectures.end()) {
    std::vector<std::string> names;
    names.reserve(architectures.size());
    for (const auto& each : architectures)
      names.emplace_back(each.name);
    return fail(errc::invalid_argument,
                "the GGUF architecture {} is no known family of experts; known: {}",
                quote(config_.family), join(names));
  }
  TOWPATH_TRY(experts, count("expert_count", 1, max_experts));
  TOWPATH_TRY(model_width, count("embedding_length", 1, max_width));
  TOWPATH_TRY(hidden, count("moe_latent_size", 0, max_width, 0));
  TOWPATH_TRY(own_width, count("expert_feed_forward_length", 0, max_width, 0));
  TOWPATH_TRY(middle, own_width != 0 ? own_width : count("feed_forward_length", 1, max_width));
  config_.experts_per_layer = experts;
  config_.hidden = hidden != 0 ? hidden : model_width;
  config_.intermediate = middle;
  config_.gate = known->gate;
  TOWPATH_CHECK(read_limits());
  return read_layers(known->has_regular_layers);
}

status gguf_model::read_limits() {
  const auto& given = header_.numbers[config_.family + ".swiglu_clamp_exp"];
  if (given.empty())
    return {};
  std::vector<float> limits(given.size());
  std::ranges::transform(given, limits.begin(), [](double limit) {
    return limit > 0 && limit < 1e30 ? static_cast<float>(limit) : activation{}.limit;
  });
  const bool is_uniform = std::ranges::count(limits, limits[0]) == std::ssize(limits);
  if (config_.family == "deepseek4" && is_uniform) {
    config_.gate.limit = limits[0];
  } else if (config_.family == "step35") {
    limits.resize(max_layers, float{limits.back()});
    config_.limits = std::move(limits);
  } else {
    return fail(errc::invalid_argument, "it clamps its experts in a way that is not known for {}",
                config_.family);
  }
  return {};
}

status gguf_model::read_layers(bool has_regular_layers) {
  TOWPATH_TRY(blocks, count("block_count", 1, max_layers));
  // The last blocks may predict further tokens, and are then no layers of the model to an engine.
  TOWPATH_TRY(drafts, count("nextn_predict_layers", 0, blocks, 0));
  TOWPATH_TRY(dense, count("leading_dense_block_count", 0, max_layers, 0));
  TOWPATH_TRY(step, count("interleave_moe_layer_step", 1, max_layers, 1));
  for (std::uint32_t layer = 0; layer < blocks - drafts; ++layer) {
    const bool is_stored = find(layer, "ffn_down_exps.weight") != nullptr;
    const bool is_declared = layer >= dense && (layer + 1) % step == 0;
    if (!whole_ && (!has_regular_layers || (is_stored && !is_declared)))
      return about("it does not say which layers have experts, so all parts are needed",
                   whole_.error());
    if (whole_ ? is_stored : is_declared)
      config_.layers.push_back(layer);
  }
  const auto total = config_.layers.size() * config_.experts_per_layer;
  if (total == 0 || total > max_experts)
    return fail(
        errc::invalid_argument,
        "it has {} experts in tensors like blk.0.ffn_down_exps.weight; it must have from 1 to {}",
        total, max_experts);
  return {};
}

result<expert_source> gguf_model::locate(expert_id id) const {
  const std::size_t hidden = config_.hidden;
  const std::size_t middle = config_.intermediate;
  const bool is_fused = find(id.layer, "ffn_gate_up_exps.weight") != nullptr;
  const auto rows = is_fused ? 2 * middle : middle;
  std::vector<matrix_layout> layouts{
      {is_fused ? "ffn_gate_up_exps" : "ffn_gate_exps",
       {},
       middle,
       hidden,
       rows,
       0,
       1,
       stacking::axis},
      {is_fused ? "ffn_gate_up_exps" : "ffn_up_exps",
       {},
       middle,
       hidden,
       rows,
       rows - middle,
       1,
       stacking::axis},
      {"ffn_down_exps", {}, hidden, middle, hidden, 0, 1, stacking::axis}};
  expert_source found;
  for (const auto& layout : std::span{layouts}.subspan(config_.gate.gated ? 0 : 1)) {
    const auto* values = find(id.layer, layout.name + ".weight");
    const auto* bias = find(id.layer, layout.name + ".bias");
    const bool needs_bias = config_.family == "gpt-oss";
    if (values == nullptr || (needs_bias && bias == nullptr)) {
      const auto name =
          fmt::format("blk.{}.{}.{}", id.layer, layout.name, values == nullptr ? "weight" : "bias");
      return whole_ ? fail(errc::invalid_argument, "{} has no tensor {}", name_, name)
                    : about("looking for tensor " + name, whole_.error());
    }
    // Gemma 4's scale belongs to its router, which the engine runs.
    const bool is_routers = config_.family == "gemma4" && &layout == &layouts.back();
    for (const auto* other : {is_routers ? nullptr : find(id.layer, layout.name + ".scale"),
                              needs_bias ? nullptr : bias})
      if (other != nullptr)
        return other->blame("a host does not apply it");
    TOWPATH_TRY(matrix, gguf_matrix(layout, config_.experts_per_layer, *values, bias));
    found.push_back(std::move(matrix));
  }
  return found;
}

} // namespace towpath::detail::experts
