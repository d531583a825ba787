#include <towpath/experts/checkpoint/quantisation.hpp>

#include <towpath/experts/checkpoint/json.hpp>
#include <towpath/experts/kernels/kernel.hpp>
#include <towpath/experts/limits.hpp>

namespace towpath::detail::experts {

result<quantisation_config> quantisation_config::parse(std::string_view text) {
  TOWPATH_TRY(config, parse_object(text, "config.json"));
  quantisation_config model;
  auto& quantisation = config["quantization_config"];
  model.name = text_in(quantisation, "quant_method");
  if (model.name.empty() &&
      (quantisation.contains("load_in_4bit") || quantisation.contains("load_in_8bit")))
    model.name = "bitsandbytes";
  if (model.name.empty() && config["quantization"].contains("group_size"))
    model.name = "mlx";
  // Toolkits that write several formats name it apart.
  for (const auto* key : {"quant_algo", "format"})
    if (const auto kind = text_in(quantisation, key); !kind.empty())
      model.name += (model.name.empty() ? "" : " ") + kind;
  if (!quantisation.is_object() || quantisation["weight_block_size"].is_null())
    return model;
  const auto& block = quantisation["weight_block_size"];
  const auto is_size = [](const json& each) {
    return each.is_number_unsigned() && each > 0 && each <= max_width;
  };
  if (!block.is_array() || block.size() != 2 || !std::all_of(block.begin(), block.end(), is_size) ||
      block[1].get<std::uint32_t>() % group_inputs != 0)
    return fail(errc::invalid_argument,
                "\"weight_block_size\" must be two sizes, the second a multiple of {}",
                group_inputs);
  model.fp8_block = {block[0], block[1]};
  return model;
}

} // namespace towpath::detail::experts
