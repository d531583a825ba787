// Opens a checkpoint and loads its experts. The input's first byte picks a valid checkpoint, and
// whether the rest edits one of its files or replaces it, so the fuzzer gets deep from the start.

#include <towpath/core/fail.hpp>
#include <towpath/experts/checkpoint/checkpoint.hpp>
#include <towpath/experts/checkpoint/json.hpp>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace towpath::detail::experts {
namespace {

using files = std::map<std::string, std::string>;

struct tensor {
  std::string name;
  std::string type;
  std::vector<std::uint64_t> shape;
};

files make_files(const std::string& family, const std::vector<tensor>& tensors) {
  json header;
  json index;
  std::uint64_t bytes = 0;
  for (const auto& [name, type, shape] : tensors) {
    const std::uint64_t element = type == "F32" ? 4 : type == "BF16" ? 2 : 1;
    const auto begin = bytes;
    bytes += std::accumulate(shape.begin(), shape.end(), element, std::multiplies{});
    const auto full = "layers.0.mlp.experts." + name;
    header[full] = {{"dtype", type}, {"shape", shape}, {"data_offsets", {begin, bytes}}};
    index["weight_map"][full] = "a";
  }
  const json config{
      {"model_type", family},    {"hidden_size", 32},
      {"intermediate_size", 32}, {"num_experts", 1},
      {"num_hidden_layers", 1},  {"quantization_config", {{"weight_block_size", {20, 32}}}}};
  const auto text = header.dump();
  const std::uint64_t length = text.size();
  return {{"a", std::string{reinterpret_cast<const char*>(&length), sizeof length} + text +
                    std::string(bytes, '<')},
          {"config.json", config.dump()},
          {"model.safetensors.index.json", index.dump()}};
}

std::vector<files> valid_checkpoints() {
  std::vector<tensor> fp8;
  for (const std::string name : {"0.gate_proj.weight", "0.up_proj.weight", "0.down_proj.weight"})
    fp8.insert(fp8.end(), {{name, "F8_E4M3", {32, 32}}, {name + "_scale_inv", "F32", {2, 1}}});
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
  return {make_files("deepseek_v3", fp8), make_files("gpt_oss", mxfp4),
          make_files("gpt_oss", transposed),
          make_files("qwen3_moe",
                     {{"gate_up_proj", "F32", {1, 64, 32}}, {"down_proj", "F32", {1, 32, 32}}})};
}

file_opener opener_of(const files& all) {
  return [&all](const std::string& name) -> result<checkpoint_file> {
    const auto found = all.find(name);
    if (found == all.end())
      return fail(errc::not_found, "no such file");
    const auto bytes = std::as_bytes(std::span{found->second});
    return checkpoint_file{name, bytes.size(),
                           [bytes](std::uint64_t at, std::span<std::byte> into) {
                             if (at > bytes.size() || into.size() > bytes.size() - at)
                               return status{fail(errc::invalid_argument, "truncated")};
                             std::ranges::copy(bytes.subspan(at, into.size()), into.begin());
                             return status{};
                           }};
  };
}

bool loads(const files& all, std::optional<weight_format> quantised) {
  const auto opened = checkpoint::open(opener_of(all), quantised);
  return opened && (*opened)->load({(*opened)->config().layers.back(), 0});
}

} // namespace
} // namespace towpath::detail::experts

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace towpath::detail::experts;
  static const auto valid = valid_checkpoints();
  if (size == 0) {
    if (!std::ranges::all_of(valid, [](const files& each) { return loads(each, {}); }))
      std::abort();
    return 0;
  }
  auto edited = valid[data[0] % 4];
  auto& text = std::next(edited.begin(), data[0] / 4 % 3)->second;
  if (data[0] / 12 % 4 == 0)
    text.assign(reinterpret_cast<const char*>(data) + 1, size - 1);
  else
    for (std::size_t at = 1; at + 3 <= size; at += 3)
      text[(data[at] + data[at + 1] % 4 * 256) % text.size()] = static_cast<char>(data[at + 2]);
  loads(edited, data[0] >= 192 ? std::optional{weight_format::int4} : std::nullopt);
  return 0;
}
