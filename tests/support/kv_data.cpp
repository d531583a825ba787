#include <support/kv_data.hpp>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

namespace towpath::test {

kv_model small_model() {
  return {"test/small", "r1", dtype::bf16, 4, {{4, 32, 32}, {4, 32, 32}}};
}

std::vector<token_id> prompt(token_id number, std::size_t blocks) {
  std::vector<token_id> tokens(blocks * small_model().block_tokens);
  std::iota(tokens.begin(), tokens.end(), number << 20U);
  return tokens;
}

kv_data::kv_data(const kv_model& model, std::size_t tokens, std::uint64_t seed) {
  const auto make = [&](std::uint32_t heads, std::uint32_t size) {
    const auto head_bytes = tokens * size * size_of(model.type);
    auto& bytes = storage_.emplace_back(heads * head_bytes);
    // A stream for each head, so that a longer request with one seed has the same prefix.
    for (std::size_t head = 0; seed != 0 && head < heads; ++head) {
      std::minstd_rand random{seed * 1'000'003 + storage_.size() * 1009 + head};
      std::generate_n(bytes.data() + head * head_bytes, head_bytes,
                      [&random] { return static_cast<std::uint8_t>(random() >> 8U); });
    }
    return tensor_view::contiguous(bytes.data(), model.type,
                                   {heads, static_cast<std::int64_t>(tokens), size});
  };
  for (const auto& layer : model.layers)
    layers_.push_back(
        {make(layer.kv_heads, layer.key_size), make(layer.kv_heads, layer.value_size)});
}

kv_tensors kv_data::tensors(kv_rank rank) const {
  std::vector<kv_layer> mine;
  for (const auto& layer : layers_) {
    const auto heads = layer.keys.shape[0];
    const auto first = heads * rank.rank / rank.world_size;
    const auto last = first + std::max<std::int64_t>(heads / rank.world_size, 1);
    mine.push_back({*layer.keys.slice(0, first, last), *layer.values.slice(0, first, last)});
  }
  return *kv_tensors::dense(std::move(mine));
}

bool kv_data::equals(const kv_data& other, std::size_t tokens) const {
  const auto same = [tokens](const tensor_view& left, const tensor_view& right) {
    const auto bytes = tokens * left.shape[2] * size_of(left.type);
    for (std::int64_t head = 0; bytes != 0 && head < left.shape[0]; ++head)
      if (std::memcmp(left.select(0, head)->data, right.select(0, head)->data, bytes) != 0)
        return false;
    return true;
  };
  return std::ranges::equal(layers_, other.layers_,
                            [&same](const kv_layer& left, const kv_layer& right) {
                              return same(left.keys, right.keys) && same(left.values, right.values);
                            });
}

bool kv_data::is_zero() const {
  return std::ranges::all_of(storage_, [](const auto& bytes) {
    return std::ranges::count(bytes, 0) == std::ssize(bytes);
  });
}

} // namespace towpath::test
