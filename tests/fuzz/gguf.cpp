// Opens a GGUF model, and loads its experts.

#include "checkpoint_files.hpp"

namespace towpath::detail::experts {
namespace {

struct stored_type {
  std::uint32_t number;
  /// Of 256 values.
  std::uint64_t bytes;
};

constexpr std::uint32_t hidden = 256;

template <class... Values>
std::string bytes_of(Values... values) {
  return (std::string{reinterpret_cast<const char*>(&values), sizeof values} + ...);
}

std::string text(const std::string& value) {
  return bytes_of(std::uint64_t{value.size()}) + value;
}

/// With one expert of one row, so that a run takes little time. Each part has some of the matrices.
std::string make_part(stored_type type, std::uint32_t number, std::uint32_t count) {
  constexpr std::uint32_t is_number = 4;
  constexpr std::uint32_t is_text = 8;
  constexpr std::uint32_t is_list = 9;
  const std::vector<std::string> values{
      text("general.architecture") + bytes_of(is_text) + text("llama"),
      text("general.alignment") + bytes_of(is_number, 1U),
      text("split.no") + bytes_of(is_number, number),
      text("split.count") + bytes_of(is_number, count),
      text("llama.block_count") + bytes_of(is_number, 1U),
      text("llama.expert_count") + bytes_of(is_number, 1U),
      text("llama.embedding_length") + bytes_of(is_number, hidden),
      text("llama.feed_forward_length") + bytes_of(is_list, is_number, std::uint64_t{1}, 1U),
      text("tokenizer.ggml.tokens") + bytes_of(is_list, is_text, std::uint64_t{1}) + text("a")};
  const auto tensor = [](const char* name, std::uint64_t inputs, std::uint64_t rows,
                         std::uint32_t kind) {
    return text(name) + bytes_of(3U, inputs, rows, std::uint64_t{1}, kind, std::uint64_t{0});
  };
  std::vector<std::string> tensors;
  if (number == 0)
    tensors = {tensor("blk.0.ffn_gate_exps.weight", hidden, 1, type.number),
               tensor("blk.0.ffn_up_exps.weight", hidden, 1, type.number)};
  if (number + 1 == count)
    tensors.push_back(tensor("blk.0.ffn_down_exps.weight", 1, hidden, 1));
  auto file = "GGUF" + bytes_of(3U, std::uint64_t{tensors.size()}, std::uint64_t{values.size()});
  for (const auto& list : {values, tensors})
    for (const auto& each : list)
      file += each;
  return file + std::string(std::max<std::size_t>(type.bytes, std::size_t{2} * hidden), '<');
}

std::vector<files> valid_models() {
  std::vector<files> all;
  for (const stored_type type :
       {stored_type{0, 1024}, {2, 144}, {8, 272}, {12, 144}, {13, 176}, {14, 210}, {39, 136}}) {
    all.push_back({{gguf_part(1), make_part(type, 0, 1)}});
    all.push_back({{gguf_part(1), make_part(type, 0, 2)}, {gguf_part(2), make_part(type, 1, 2)}});
  }
  return all;
}

} // namespace
} // namespace towpath::detail::experts

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace towpath::detail::experts;
  static const auto valid = valid_models();
  load_edited(valid, {data, size});
  return 0;
}
