// The facts here are those of transformers' code, or of vLLM's for the types that transformers
// lacks. docs/expert-models.md lists the same types, and a test compares the two.

#include <towpath/experts/checkpoint/families.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

using enum stacking;
using enum layer_pattern;
using form = activation_form;

// Names of tensors.

constexpr spelling each_proj{"experts.{}.gate_proj.weight", "experts.{}.up_proj.weight",
                             "experts.{}.down_proj.weight"};
constexpr spelling each_w{"experts.{}.w1.weight", "experts.{}.w3.weight", "experts.{}.w2.weight"};

constexpr spelling fused(std::string_view gate_up, std::string_view down,
                         transposing transposed = transposing::no, bool interleaved = false) {
  return {gate_up, gate_up, down, axis, transposed, interleaved};
}

/// As transformers holds them in memory.
constexpr spelling held(transposing transposed = transposing::no, bool interleaved = false) {
  return fused("experts.gate_up_proj", "experts.down_proj", transposed, interleaved);
}

constexpr spelling with_biases(spelling names) {
  names.has_biases = true;
  return names;
}

constexpr auto linears = fused("input_linear.weight", "output_linear.weight");

constexpr std::array usual_names{each_proj, each_w, held(), linears};
constexpr std::array aria_names{
    held(transposing::all), fused("experts.fc1.weight", "experts.fc2.weight", transposing::all)};
constexpr std::array dbrx_names{
    spelling{"experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2", flat, transposing::down_only}};
constexpr std::array gpt_oss_names{with_biases(held(transposing::all, true))};
constexpr std::array inkling_names{
    held(), fused("experts.w13_weight", "experts.w2_weight", transposing::no, true)};
constexpr std::array llama4_names{each_proj, held(transposing::all)};
constexpr std::array nemotron_names{
    spelling{"", "experts.{}.up_proj.weight", "experts.{}.down_proj.weight"},
    spelling{"", "experts.up_proj", "experts.down_proj", axis},
    spelling{"", "experts.gate_and_up_projs", "experts.down_projs", axis, transposing::all}};
constexpr std::array nllb_names{
    with_biases({"", "experts.expert_{}.fc1.weight", "experts.expert_{}.fc2.weight"})};
constexpr std::array privacy_filter_names{with_biases(held(transposing::all))};
constexpr std::array qwen3_vl_names{each_proj, held(transposing::by_shape)};
constexpr std::array step_names{
    spelling{"moe.gate_proj.weight", "moe.up_proj.weight", "moe.down_proj.weight", axis},
    spelling{"moe.experts.{}.gate_proj.weight", "moe.experts.{}.up_proj.weight",
             "moe.experts.{}.down_proj.weight"},
    fused("mlp.experts.gate_up_proj", "mlp.experts.down_proj")};
constexpr std::array switch_names{
    spelling{"", "experts.expert_{}.wi.weight", "experts.expert_{}.wo.weight"}};

constexpr tensor_places in_mlp(std::span<const spelling> names = usual_names,
                               std::string_view or_in = {}) {
  return {{"layers.{}.mlp.", or_in}, names};
}

constexpr tensor_places in(std::string_view block, std::span<const spelling> names = usual_names) {
  return {{block}, names};
}

constexpr auto usual_places = in_mlp(usual_names, "layers.{}.block_sparse_moe.");
constexpr auto in_feed_forward = in("layers.{}.feed_forward.");

constexpr auto prefixes = std::to_array<std::string_view>(
    {"model.", "", "model.language_model.", "language_model.model.", "language_model.",
     "model.language_model.model.", "backbone.", "language_model.backbone.", "transformer.",
     "model.llm.", "llm.model.", "thinker.model.", "thinker.model.language_model.",
     "model.decoder.", "language.model."});

// Layers.

constexpr layer_rule all_layers{};

constexpr layer_rule first_k(std::uint32_t dense, layer_pattern pattern = after_dense) {
  return {pattern, dense, "first_k_dense_replace"};
}

constexpr layer_rule listed_or(layer_rule otherwise) {
  otherwise.listed = true;
  return otherwise;
}

constexpr layer_rule after(std::uint32_t dense, const char* key = nullptr) {
  return {after_dense, dense, key};
}

// Sizes and activations.

/// The experts are as wide as a dense layer would be.
constexpr size_keys wide{"intermediate_size"};

constexpr family row(std::string_view types, layer_rule layers, size_keys sizes = {},
                     activation_rule gate = {}, tensor_places places = usual_places,
                     disputed_key disputed = {}) {
  return {types, layers, sizes, gate, places, disputed};
}

constexpr std::array families{
    row("flex_olmo granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe "
        "minimax minimax_m2 mixtral olmoe phimoe",
        all_layers, wide),
    row("kolibri1 lara_mini qwen3_5_moe_text qwen4_exp_text qwen4_moe_text solar_open zaya",
        all_layers),
    row("qwen2_moe qwen3_moe qwen3_next qwen3_omni_moe_text", {by_sparse_step}),
    row("flint", {by_sparse_step, 2}),
    row("kolibri1_1", {by_exception, 2}),
    row("qwen3_vl_moe_text", {by_sparse_step}, {}, {}, in_mlp(qwen3_vl_names)),
    row("deepseek_v2 dots1 mistral4", first_k(0)),
    row("glm4_moe glm4v_moe_text param2moe sarvam_mla sarvam_moe", first_k(1)),
    // save_pretrained calls Kimi K2.5's layers "blocks".
    row("deepseek_v3 kimi_k2", first_k(3), {}, {},
        {{usual_places.blocks[0], usual_places.blocks[1], "blocks.{}.mlp."}, usual_names}),
    row("deepseek", first_k(0, by_frequency)),
    row("deepseek_v32 glm_moe_dsa", listed_or(first_k(3))),
    row("deepseek_ocr2_text kimi_linear minicpm5_moe unlimited_ocr_text", listed_or(first_k(1))),
    row("exaone_moe", listed_or(first_k(1)), {}, {}, usual_places, {"swiglu_limits", 0}),
    row("mistral_large4_text", listed_or(first_k(1)), {}, {}, in_mlp(usual_names, "layers.{}.")),
    row("cohere2_moe", listed_or(first_k(0)), wide),
    row("axk1 axk2 dots3_note_text", listed_or(first_k(1, by_frequency))),
    row("mellum", listed_or(all_layers)),
    row("glm4_moe_lite hy_v3 laguna mimo_v2_flash", listed_or(after(1))),
    row("beam", listed_or(after(3))),
    row("afmoe", after(1, "num_dense_layers")),
    row("ernie4_5_moe", {ernie}),
    row("jamba", {jamba}, wide, {}, in_feed_forward),
    row("jetmoe", all_layers, wide, {form::named, "activation_function"}),
    row("lfm2_moe", after(2, "num_dense_layers"), {}, {form::silu}, in_feed_forward),
    row("longcat_flash", all_layers,
        {.intermediate = "expert_ffn_hidden_size", .layers = "num_layers"}),
    row("aria_text", all_layers, wide, {form::silu}, in_mlp(aria_names)),
    row("dbrx", all_layers,
        {.intermediate = "ffn_hidden_size",
         .hidden = "d_model",
         .layers = "n_layers",
         .nested = "ffn_config"},
        {form::named, "ffn_act_fn"}, in("blocks.{}.ffn.", dbrx_names)),
    row("llama4_text", {llama4}, wide, {}, in("layers.{}.feed_forward.", llama4_names)),
    row("inkling_text", listed_or(after(0, "dense_mlp_idx")), {}, {}, in_mlp(inkling_names)),
    row("step3_text", {by_enumeration, 1}, {}, {form::silu}, in("layers.{}.", step_names)),

    row("gemma4_text", {gemma}, {}, {form::named, "hidden_activation", "gelu_pytorch_tanh"},
        in("layers.{}.")),
    row("diffusion_gemma_text", all_layers, {},
        {form::named, "hidden_activation", "gelu_pytorch_tanh"}, in("layers.{}.")),
    row("deepseek_v4", all_layers, {}, {form::clamped}, in_mlp(usual_names, "layers.{}.ffn.")),
    row("glm5_next_text", listed_or(after(3)), {}, {form::clamped}),
    row("hy_v4 hy_v4_vl_text", listed_or(after(1)), {}, {form::clamped}),
    row("bailing_hybrid", listed_or(first_k(2)), {}, {form::clamped_after}),
    row("step3p5", listed_or({by_enumeration, 3}), {}, {form::clamped_after},
        in("layers.{}.", step_names)),
    row("gpt_oss", all_layers, wide, {form::gpt_oss}, {usual_places.blocks, gpt_oss_names}),
    row("openai_privacy_filter", all_layers, wide, {form::gpt_oss}, in_mlp(privacy_filter_names)),
    row("minimax_m3_vl_text", listed_or({by_frequency}), wide, {form::gpt_oss}, usual_places,
        {"swiglu_beta", 1}),
    row("inkling2_loop_text inkling2_text", all_layers, {}, {form::softcapped},
        in_mlp(inkling_names)),

    row("nemotron_h", {nemotron}, {.hidden = "moe_latent_size"},
        {form::ungated, "mlp_hidden_act", "relu2"}, in("layers.{}.mixer.", nemotron_names)),
    row("nllb-moe", {nllb},
        {.intermediate = "encoder_ffn_dim",
         .hidden = "d_model",
         .layers = "encoder_layers",
         .decoder_intermediate = "decoder_ffn_dim"},
        {form::ungated, "activation_function", "relu"},
        {{"encoder.layers.{}.ffn."}, nllb_names, "decoder.layers.{}.ffn."}),
    row("switch_transformers", {switch_transformers},
        {.intermediate = "d_ff", .hidden = "d_model", .layers = "num_layers"},
        {form::ungated, "dense_act_fn", "relu"},
        {{"encoder.block.{}.layer.1.mlp."}, switch_names, "decoder.block.{}.layer.2.mlp."}),
};

// A model that is not listed here is refused even if its text_config is of a known type, since its
// own code may compute the experts in another way.
constexpr auto wrappers = std::to_array<wrapper>({
    {"aria", "aria_text", true},
    {"deepseek_ocr2", "deepseek_ocr2_text"},
    {"deepseek_vl_v2", "deepseek_v2", false, "language_config"},
    {"diffusion_gemma", "diffusion_gemma_text"},
    {"dots3_note", "dots3_note_text"},
    {"gemma4", "gemma4_text"},
    {"glm4v_moe", "glm4v_moe_text"},
    {"glm5_next", "glm5_next_text"},
    {"hy_v4_vl", "hy_v4_vl_text"},
    {"inkling2", "inkling2_text"},
    {"inkling2_loop", "inkling2_loop_text"},
    {"inkling_mm_model", "inkling_text"},
    {"internvl mistral3", "", true},
    {"internvl_chat", "", true, "llm_config"},
    {"kimi_k25", "deepseek_v3", true},
    {"kimi_vl", "deepseek_v2"},
    {"llama4", "llama4_text"},
    {"minimax_m3_vl", "minimax_m3_vl_text"},
    {"mistral_large4", "mistral_large4_text"},
    {"nemo_speechlm nemotron_h_omni", "nemotron_h", true},
    {"qwen3_5_moe", "qwen3_5_moe_text"},
    {"qwen3_omni_moe", "qwen3_omni_moe_thinker", false, "thinker_config"},
    {"qwen3_omni_moe_thinker", "qwen3_omni_moe_text"},
    {"qwen3_vl_moe", "qwen3_vl_moe_text"},
    {"qwen4_exp", "qwen4_exp_text"},
    {"qwen4_moe", "qwen4_moe_text"},
    {"step3_vl", "step3_text"},
    {"step3p7", "step3p5"},
    {"unlimited_ocr", "unlimited_ocr_text"},
});

struct refusal {
  std::string_view types;
  std::string_view reason;
};

constexpr auto refusals = std::to_array<refusal>({
    {"doge", "its experts are rows of two embeddings, and no MLPs"},
    {"ergo muse_spark muse_spark_text", "a norm follows each of its experts"},
    {"ernie4_5_vl_moe ernie4_5_vl_moe_text",
     "each layer has experts of two sizes, for text and for images"},
    {"dots3_note_vision_encoder qwen3_omni_moe_talker_text",
     "it is a part beside a language model, and its experts stay with the engine"},
    {"vitpose vitpose_backbone", "its experts are single matrices, and no MLPs"},
});

template <class Row, std::size_t Size>
const Row* row_of(const std::array<Row, Size>& table, std::string_view type) {
  const auto* found = std::ranges::find_if(table, [type](const Row& each) {
    return each.types.find(type) != std::string_view::npos &&
           std::ranges::count(split(each.types, ' '), type) != 0;
  });
  return found == table.end() ? nullptr : found;
}

} // namespace

std::span<const std::string_view> tensor_prefixes() {
  return prefixes;
}

const wrapper* wrapper_of(std::string_view type) {
  return row_of(wrappers, type);
}

result<const family*> family_of(std::string_view type) {
  if (const auto* found = row_of(families, type))
    return found;
  if (const auto* refused = row_of(refusals, type))
    return fail(errc::invalid_argument, "the model_type {} is not supported: {}", quote(type),
                refused->reason);
  return fail(errc::invalid_argument,
              "the model_type {} is no known family of experts, and a host does not guess how to "
              "compute them; docs/expert-models.md lists the known ones",
              quote(type));
}

} // namespace towpath::detail::experts
