#include <towpath/experts/checkpoint/layout.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/checkpoint/families.hpp>

#include <algorithm>
#include <utility>

namespace towpath::detail::experts {
namespace {

/// `pattern`, with `number` in the place of its `{}` if it has one.
std::string filled(std::string_view pattern, std::uint32_t number) {
  std::string text{pattern};
  if (const auto at = text.find("{}"); at != std::string::npos)
    text.replace(at, 2, std::to_string(number));
  return text;
}

/// The paths that may lead from the language model to a layer's experts.
std::vector<std::string> blocks_of(const tensor_places& places, const model_config& model,
                                   std::uint32_t layer) {
  if (model.first_decoder_layer && layer >= *model.first_decoder_layer)
    return {filled(places.decoder_block, layer - *model.first_decoder_layer)};
  std::vector<std::string> blocks;
  for (const auto block : places.blocks)
    if (!block.empty())
      blocks.push_back(filled(block, layer));
  return blocks;
}

struct found_names {
  const spelling* form;
  /// Of the gate if there is one, and of the up and down matrices.
  std::vector<std::string> names;
};

found_names spell(const spelling& form, const std::string& start, std::uint32_t index) {
  found_names found{&form, {}};
  for (const auto name : {form.gate, form.up, form.down})
    if (!name.empty())
      found.names.push_back(start + filled(name, index));
  return found;
}

result<found_names> names_of(const tensor_directory& tensors, const tensor_places& places,
                             const model_config& model, expert_id id) {
  const auto blocks = blocks_of(places, model, id.layer);
  for (const auto prefix : tensor_prefixes())
    for (const auto& block : blocks)
      for (const auto& form : places.spellings) {
        auto found = spell(form, std::string{prefix} + block, id.index);
        if (std::ranges::any_of(found.names,
                                [&](const auto& name) { return tensors.has_matrix(name); }))
          return found;
      }
  const auto layer =
      blocks[0].substr(0, blocks[0].find('.', blocks[0].find_first_of("0123456789")) + 1);
  std::string start = "model.";
  std::string other;
  for (const auto prefix : tensor_prefixes())
    if (other = tensors.first_under(std::string{prefix} + layer); !other.empty()) {
      start = prefix;
      break;
    }
  return fail(errc::invalid_argument,
              "the safetensors have no tensor like {}, which config.json calls for{}{}",
              spell(places.spellings[0], start + blocks[0], id.index).names[0],
              other.empty() ? "" : "; that layer has ", printable(other));
}

/// Sets `transposed` where a matrix's shape is that of its transpose.
status transpose_by_shape(const tensor_directory& tensors, std::vector<matrix_layout>& matrices) {
  for (auto& matrix : matrices) {
    const auto stored = tensors.find(matrix.name);
    matrix.transposed = stored && stored->shape.size() == 3 &&
                        matrix.inputs != matrix.stored_rows &&
                        std::cmp_equal(stored->shape[1], matrix.inputs) &&
                        std::cmp_equal(stored->shape[2], matrix.stored_rows);
  }
  // Beside a transposed matrix, vLLM transposes a square one too, and transformers does not.
  const auto square = std::ranges::find_if(
      matrices, [](const auto& matrix) { return matrix.inputs == matrix.stored_rows; });
  if (square != matrices.end() && std::ranges::any_of(matrices, &matrix_layout::transposed))
    return fail(errc::invalid_argument,
                "{} is square, so it is not known whether it is transposed as the matrix beside it "
                "is; store each expert's matrices as tensors of their own",
                printable(square->name));
  return {};
}

std::string bias_of(const std::string& name) {
  constexpr std::string_view weight = "weight";
  return name.ends_with(weight) ? name.substr(0, name.size() - weight.size()) + "bias"
                                : name + "_bias";
}

} // namespace

result<std::vector<matrix_layout>> layout_of(const tensor_directory& tensors,
                                             const model_config& model, expert_id id) {
  TOWPATH_TRY(kind, family_of(model.family));
  TOWPATH_TRY(spelled, names_of(tensors, kind->places, model, id));
  const auto& form = *spelled.form;
  std::vector<matrix_layout> found;
  for (const auto& name : spelled.names) {
    const bool down = &name == &spelled.names.back();
    const bool fused = !down && form.gate == form.up;
    matrix_layout matrix{.name = name,
                         .bias_name = form.has_biases ? bias_of(name) : "",
                         .outputs = down ? model.hidden : model.intermediate,
                         .inputs = down ? model.intermediate : model.hidden,
                         .stacked = form.stacked,
                         .transposed = form.transposed == transposing::all ||
                                       (down && form.transposed == transposing::down_only)};
    matrix.stored_rows = matrix.outputs * (fused ? 2 : 1);
    matrix.first = fused && !found.empty() ? (form.interleaved ? 1 : matrix.outputs) : 0;
    matrix.step = fused && form.interleaved ? 2 : 1;
    found.push_back(std::move(matrix));
  }
  if (form.transposed == transposing::by_shape)
    TOWPATH_CHECK(transpose_by_shape(tensors, found));
  return found;
}

bool may_be_of_an_expert(std::string_view name) {
  constexpr std::array<std::string_view, 5> marks{".experts.", "put_linear.", ".moe.gate_proj.",
                                                  ".moe.up_proj.", ".moe.down_proj."};
  return std::ranges::any_of(
      marks, [name](auto mark) { return name.find(mark) != std::string_view::npos; });
}

} // namespace towpath::detail::experts
