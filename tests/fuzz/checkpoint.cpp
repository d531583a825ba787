// Opens a checkpoint of safetensors, and loads its experts.

#include "checkpoint_files.hpp"

#include <towpath/experts/checkpoint/json.hpp>

#include <numeric>

namespace towpath::detail::experts {
namespace {

struct tensor {
  std::string name;
  std::string type;
  std::vector<std::uint64_t> shape;
};

files make_files(const std::string& family, const std::vector<tensor>& tensors,
                 const std::string& method = "fp8") {
  json header;
  json index;
  std::uint64_t bytes = 0;
  for (const auto& [name, type, shape] : tensors) {
    const std::uint64_t element = type.ends_with("32") ? 4 : type.ends_with("16") ? 2 : 1;
    const auto begin = bytes;
    bytes += std::accumulate(shape.begin(), shape.end(), element, std::multiplies{});
    const auto full = "layers.0.mlp.experts." + name;
    header[full] = {{"dtype", type}, {"shape", shape}, {"data_offsets", {begin, bytes}}};
    index["weight_map"][full] = "a";
  }
  const json config{
      {"model_type", family},
      {"hidden_size", 32},
      {"intermediate_size", 32},
      {"num_experts", 1},
      {"num_hidden_layers", 1},
      {"quantization_config", {{"quant_method", method}, {"weight_block_size", {20, 32}}}}};
  const auto text = header.dump();
  const std::uint64_t length = text.size();
  return {{"a", std::string{reinterpret_cast<const char*>(&length), sizeof length} + text +
                    std::string(bytes, '\0')},
          {"config.json", config.dump()},
          {"model.safetensors.index.json", index.dump()}};
}

/// Each of the three matrices has all of `parts`.
files by_matrix(const std::string& method, const std::vector<tensor>& parts) {
  std::vector<tensor> all;
  for (const std::string matrix : {"0.gate_proj.", "0.up_proj.", "0.down_proj."})
    for (const auto& [name, type, shape] : parts)
      all.push_back({matrix + name, type, shape});
  return make_files("qwen3_moe", all, method);
}

std::vector<files> valid_checkpoints() {
  std::vector<tensor> mxfp4;
  std::vector<tensor> transposed;
  for (const auto& [name, rows] :
       {std::pair<std::string, std::uint64_t>{"gate_up_proj", 64}, {"down_proj", 32}}) {
    const tensor bias{name + "_bias", "BF16", {1, rows}};
    mxfp4.insert(
        mxfp4.end(),
        {{name + "_blocks", "U8", {1, rows, 1, 16}}, {name + "_scales", "U8", {1, rows, 1}}, bias});
    transposed.insert(transposed.end(), {{name, "BF16", {1, 32, rows}}, bias});
  }
  return {by_matrix("fp8", {{"weight", "F8_E4M3", {32, 32}}, {"weight_scale_inv", "F32", {2, 1}}}),
          by_matrix("gptq", {{"qweight", "I32", {4, 32}},
                             {"qzeros", "I32", {1, 4}},
                             {"scales", "F16", {1, 32}},
                             {"g_idx", "I32", {32}}}),
          by_matrix(
              "awq",
              {{"qweight", "I32", {32, 4}}, {"qzeros", "I32", {1, 4}}, {"scales", "F16", {1, 32}}}),
          by_matrix("compressed-tensors", {{"weight_packed", "I32", {32, 8}},
                                           {"weight_zero_point", "I32", {8, 1}},
                                           {"weight_scale", "BF16", {32, 1}}}),
          by_matrix("modelopt", {{"weight", "U8", {32, 16}},
                                 {"weight_scale", "F8_E4M3", {32, 2}},
                                 {"weight_scale_2", "F32", {}}}),
          make_files("gpt_oss", mxfp4),
          make_files("gpt_oss", transposed),
          make_files("qwen3_moe",
                     {{"gate_up_proj", "F32", {1, 64, 32}}, {"down_proj", "F32", {1, 32, 32}}})};
}

} // namespace
} // namespace towpath::detail::experts

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace towpath::detail::experts;
  static const auto valid = valid_checkpoints();
  load_edited(valid, {data, size});
  return 0;
}
