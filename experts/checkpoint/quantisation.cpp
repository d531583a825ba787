#include <towpath/experts/checkpoint/quantisation.hpp>

#include <towpath/experts/checkpoint/json.hpp>
#include <towpath/experts/kernels/kernel.hpp>
#include <towpath/experts/limits.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

using enum quantisation_method;

bool is_size(const json& value) {
  return value.is_number_unsigned() && value > 0 && value <= max_width;
}

/// Calls `visit` with the value of every key of that name, at any depth.
template <class Visit>
void each_value(const json& tree, std::string_view key, const Visit& visit) {
  for (const auto& [name, value] : tree.items()) {
    if (name == key && !value.is_null())
      visit(value);
    if (value.is_structured())
      each_value(value, key, visit);
  }
}

/// The way in which GPTQ or AWQ packs its integers.
std::string packing_of(const json& settings) {
  for (const auto* key : {"checkpoint_format", "format", "version"})
    if (const auto packing = text_in(settings, key); !packing.empty())
      return lower_case(packing);
  return settings.contains("is_marlin_format") && settings["is_marlin_format"] == true ? "marlin"
                                                                                       : "";
}

quantisation_method method_of(const std::string& name, const std::string& packing) {
  if (name == "gptq")
    return packing.empty() || packing == "gptq" ? gptq : packing == "gptq_v2" ? gptq_v2 : other;
  if (name == "awq")
    return packing.empty() || packing == "gemm" ? awq : other;
  if (name == "fp8" || name == "mxfp8" || name == "mxfp4")
    return fp8;
  if (name == "compressed-tensors")
    return compressed_tensors;
  return name.starts_with("modelopt") ? modelopt : name.empty() ? none : other;
}

/// Rotated weights give wrong results unless their activations are rotated too.
status check_has_no_rotation(const json& settings) {
  bool rotates = !text_in(settings, "rotation").empty();
  each_value(settings, "location", [&](const json& place) {
    rotates = rotates || place == "input" || place == "output";
  });
  if (rotates)
    return fail(errc::invalid_argument, "\"quantization_config\" has transforms or rotations of "
                                        "the activations, which a host does not apply");
  return {};
}

status read_blocks(const json& settings, quantisation_config& into) {
  bool is_valid = true;
  for (const auto* key : {"weight_block_size", "block_structure"})
    each_value(settings, key, [&](const json& block) {
      if (block.is_array() && block.size() == 2 &&
          std::all_of(block.begin(), block.end(), is_size) &&
          block[1].get<std::size_t>() % group_inputs == 0)
        into.fp8_blocks.push_back({block[0], block[1]});
      else
        is_valid = is_valid && key != std::string_view{"weight_block_size"};
    });
  if (!is_valid)
    return fail(errc::invalid_argument,
                "\"weight_block_size\" must be two sizes, the second a multiple of {}",
                group_inputs);
  if (into.fp8_blocks.empty())
    into.fp8_blocks.push_back({128, 128});
  each_value(settings, "group_size", [&](const json& size) {
    if (is_size(size))
      into.integer_blocks.push_back({1, size});
  });
  return {};
}

} // namespace

result<quantisation_config> quantisation_config::parse(std::string_view config) {
  TOWPATH_TRY(all, parse_object(config, "config.json"));
  const auto settings =
      all["quantization_config"].is_object() ? all["quantization_config"] : json::object();
  quantisation_config found{text_in(settings, "quant_method")};
  if (found.name.empty() &&
      (settings.contains("load_in_4bit") || settings.contains("load_in_8bit")))
    found.name = "bitsandbytes";
  if (found.name.empty() && all["quantization"].contains("group_size"))
    found.name = "mlx";
  const auto packing = packing_of(settings);
  found.method = method_of(lower_case(found.name), packing);
  // Toolkits that write several formats name them apart.
  for (const auto& kind : {text_in(settings, "quant_algo"), packing})
    if (!kind.empty() && kind != found.name)
      found.name += (found.name.empty() ? "" : " ") + kind;
  TOWPATH_CHECK(check_has_no_rotation(settings));
  TOWPATH_CHECK(read_blocks(settings, found));
  return found;
}

} // namespace towpath::detail::experts
