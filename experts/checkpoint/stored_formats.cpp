#include <towpath/experts/checkpoint/stored_formats.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

using enum quantisation_method;

/// Some quantisations keep tensors that we know, which mean something else by others beside them.
status check_is_whole(const tensor_finder& finder) {
  // These describe activations, or repeat the shape. AutoGPTQ gives every matrix a bias of zeros.
  constexpr std::array harmless{"input_scale",  "input_global_scale", "input_zero_point",
                                "output_scale", "weight_shape",       "bias"};
  const auto& name = finder.layout().name;
  const auto method = finder.quantisation().method;
  const bool owns_module = method != none && method != fp8 && name.ends_with(".weight");
  const auto& found = finder.found();
  const bool is_plain = found.size() == (finder.layout().bias_name.empty() ? 1 : 2);
  if (!owns_module && !is_plain)
    return {};
  for (const auto& other :
       finder.tensors().names_under(owns_module ? finder.beside("") : name + "_scale"))
    if (std::ranges::count(found, other, &stored_tensor::name) == 0 &&
        std::ranges::count(harmless, other.substr(other.rfind('.') + 1)) == 0)
      return found[0].blame(
          fmt::format("it is {}, but has {} beside it", found[0].type, printable(other)));
  return {};
}

result<matrix_source> find_values(tensor_finder& finder) {
  const auto& tensors = finder.tensors();
  const auto& name = finder.layout().name;
  const auto method = finder.quantisation().method;
  if (tensors.contains(name + "_blocks"))
    return find_mxfp4(finder, name + "_blocks", name + "_scales");
  if ((method == gptq || method == gptq_v2) && tensors.contains(finder.beside("qweight")))
    return find_gptq(finder);
  if (method == awq && tensors.contains(finder.beside("qweight")))
    return find_awq(finder);
  if (method == compressed_tensors && tensors.contains(name + "_packed")) {
    TOWPATH_TRY(packed, tensors.find(name + "_packed"));
    if (packed.type != "U8")
      return find_compressed_integers(finder, true);
    return tensors.contains(name + "_global_scale")
               ? find_nvfp4(finder, packed.name)
               : find_mxfp4(finder, packed.name, name + "_scale");
  }
  if (const auto other = tensors.first_under(finder.beside("qweight"));
      !other.empty() && !tensors.contains(name))
    return fail(errc::invalid_argument,
                "the tensor {} is of GPTQ, AWQ or a format like them, and \"quantization_config\" "
                "in config.json names neither",
                printable(other));
  TOWPATH_TRY(values, tensors.find(name));
  if (method == compressed_tensors && values.type == "I8")
    return find_compressed_integers(finder, false);
  // ModelOpt's older exports describe themselves only in a file of their own.
  if ((method == modelopt || method == none) && tensors.contains(name + "_scale_2"))
    return find_nvfp4(finder, name);
  return find_floats(finder);
}

} // namespace

result<expert_source> locate(const tensor_directory& tensors, const model_config& model,
                             expert_id id) {
  TOWPATH_TRY(layouts, layout_of(tensors, model, id));
  expert_source found;
  for (const auto& layout : layouts) {
    tensor_finder finder{tensors, model, layout};
    TOWPATH_TRY(matrix, find_values(finder));
    if (!layout.bias_name.empty()) {
      TOWPATH_TRY(bias,
                  finder.find(layout.bias_name, axes(layout.stored_rows), {"F32", "F16", "BF16"}));
      matrix.read_biases = bias_reader(std::move(bias));
    }
    TOWPATH_CHECK(check_is_whole(finder));
    matrix.tensors = finder.found();
    found.push_back(std::move(matrix));
  }
  return found;
}

} // namespace towpath::detail::experts
