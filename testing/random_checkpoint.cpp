#include <towpath/testing/random_checkpoint.hpp>

#include <towpath/core/units.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/experts/checkpoint/json.hpp>
#include <towpath/experts/weights/floats.hpp>

#include <fstream>

namespace towpath::detail::experts {
namespace {

/// `text`, and then `values` random numbers of about the size of `scale`.
checkpoint_file make_file(const std::string& name, const std::string& text, std::uint64_t values,
                          std::uint64_t seed, float scale) {
  const auto read = [=](std::uint64_t offset, std::span<std::byte> into) {
    for (; !into.empty() && offset < text.size(); into = into.subspan(1))
      into[0] = static_cast<std::byte>(text[offset++]);
    for (std::size_t at = 0; at < into.size(); at += 2) {
      auto bits = ((offset - text.size() + at) * 0x9e3779b97f4a7c15) ^ seed;
      bits = (bits ^ bits >> 29U) * 0xbf58476d1ce4e5b9;
      const auto value =
          to_bf16(static_cast<float>(static_cast<std::int32_t>(bits >> 32U)) * 0x1p-30F * scale);
      std::memcpy(&into[at], &value, sizeof value);
    }
    return status{};
  };
  return {name, text.size() + 2 * values, read};
}

} // namespace

file_opener random_checkpoint(const random_model& model) {
  const json config{{"model_type", "qwen3_moe"},
                    {"hidden_size", model.hidden},
                    {"moe_intermediate_size", model.intermediate},
                    {"num_experts", model.experts},
                    {"num_hidden_layers", model.layers}};
  json header;
  std::uint64_t bytes = 0;
  const auto add = [&](const std::string& name, std::uint64_t rows, std::uint64_t columns) {
    const auto begin = std::exchange(bytes, bytes + model.experts * rows * columns * 2);
    header[name] = {{"dtype", "BF16"},
                    {"shape", {model.experts, rows, columns}},
                    {"data_offsets", {begin, bytes}}};
  };
  for (std::uint32_t layer = 0; layer < model.layers; ++layer) {
    add(fmt::format("model.layers.{}.mlp.experts.gate_up_proj", layer), 2 * model.intermediate,
        model.hidden);
    add(fmt::format("model.layers.{}.mlp.experts.down_proj", layer), model.hidden,
        model.intermediate);
  }
  auto start = header.dump();
  const std::uint64_t length = round_up(start.size(), 8);
  start.resize(length, ' ');
  start.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  return [=, text = config.dump()](const std::string& name) -> result<checkpoint_file> {
    if (name == "config.json")
      return make_file(name, text, 0, 0, 0);
    if (name == "model.safetensors")
      return make_file(name, start, bytes / 2, model.seed << 32U,
                       1 / std::sqrt(static_cast<float>(model.hidden)));
    return fail(errc::not_found, "there is no {}", name);
  };
}

status save_checkpoint(const file_opener& source, const std::string& folder) {
  for (const auto* name : {"config.json", "model.safetensors"}) {
    TOWPATH_TRY(file, source(name));
    std::ofstream out{folder + '/' + name, std::ios::binary};
    byte_buffer piece;
    for (std::uint64_t offset = 0; offset < file.size; offset += piece.size()) {
      piece.resize(std::min(mib, file.size - offset));
      TOWPATH_CHECK(file.read(offset, piece));
      out.write(reinterpret_cast<const char*>(piece.data()), std::ssize(piece));
    }
    if (!out.flush())
      return fail_errno(errc::io, "cannot write {}/{}", folder, name);
  }
  return {};
}

} // namespace towpath::detail::experts
