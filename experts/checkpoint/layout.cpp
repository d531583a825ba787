#include <towpath/experts/checkpoint/layout.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

/// The names of the gate, up and down tensors. The first two are the same if they are stacked.
result<std::array<std::string, 3>> names_of(const tensor_directory& tensors, expert_id id) {
  const auto own = fmt::format("experts.{}.", id.index);
  const std::array<std::array<std::string, 3>, 4> spellings{
      {{own + "gate_proj.weight", own + "up_proj.weight", own + "down_proj.weight"},
       {own + "w1.weight", own + "w3.weight", own + "w2.weight"},
       {"experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"},
       {"input_linear.weight", "input_linear.weight", "output_linear.weight"}}};
  for (const auto* model : {"model.", ""})
    for (const auto* block : {"mlp", "block_sparse_moe"})
      for (auto names : spellings) {
        for (auto& name : names)
          name.insert(0, fmt::format("{}layers.{}.{}.", model, id.layer, block));
        if (std::ranges::any_of(names, [&](const auto& name) { return tensors.has_matrix(name); }))
          return names;
      }
  const auto other = tensors.first_under(fmt::format("model.layers.{}.", id.layer));
  return fail(
      errc::invalid_argument,
      "the safetensors have no tensor like model.layers.{}.mlp.{}, which config.json calls for{}{}",
      id.layer, spellings[0][0], other.empty() ? "" : "; that layer has ", printable(other));
}

} // namespace

result<std::vector<matrix_layout>> layout_of(const tensor_directory& tensors,
                                             const model_config& model, expert_id id) {
  TOWPATH_TRY(names, names_of(tensors, id));
  const bool stacked = names[0] == names[1];
  const bool interleaved = stacked && model.is_gpt_oss();
  std::vector<matrix_layout> found;
  for (std::size_t at = 0; at < names.size(); ++at) {
    const bool down = at == 2;
    matrix_layout matrix{.name = names[at],
                         .bias_name = model.is_gpt_oss() ? names[at] + "_bias" : "",
                         .outputs = down ? model.hidden : model.intermediate,
                         .inputs = down ? model.intermediate : model.hidden,
                         .stacked = stacked ? stacking::axis : stacking::none,
                         .transposed = model.is_gpt_oss()};
    matrix.stored_rows = matrix.outputs * (stacked && !down ? 2 : 1);
    matrix.first = stacked && at == 1 ? (interleaved ? 1 : matrix.outputs) : 0;
    matrix.step = interleaved && !down ? 2 : 1;
    found.push_back(std::move(matrix));
  }
  return found;
}

bool may_be_of_an_expert(std::string_view name) {
  return name.find(".experts.") != std::string_view::npos ||
         name.find("put_linear.") != std::string_view::npos;
}

} // namespace towpath::detail::experts
