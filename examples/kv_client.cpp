// Stores a prompt's KV tensors, and loads them for a longer prompt that starts the same way.
//
//   kv_client [HOST:PORT]     with no address, the node runs inside this process

#include <towpath/client/kv_cache.hpp>

#include <algorithm>
#include <iostream>
#include <numeric>

namespace {

constexpr std::int64_t layers = 4;
constexpr std::int64_t heads = 8;
constexpr std::int64_t head_size = 64;
constexpr std::int64_t max_tokens = 128;

/// An engine's memory: for each layer, keys and values of [heads, tokens, head_size].
struct engine_memory {
  std::vector<float> values = std::vector<float>(layers * 2 * heads * max_tokens * head_size);

  towpath::kv_tensors tensors() {
    const auto all = towpath::tensor_view::contiguous(values.data(), towpath::dtype::f32,
                                                      {layers * 2, heads, max_tokens, head_size});
    std::vector<towpath::kv_layer> pairs;
    pairs.reserve(layers);
    for (std::int64_t layer = 0; layer < layers; ++layer)
      pairs.push_back({*all.select(0, 2 * layer), *all.select(0, 2 * layer + 1)});
    return *towpath::kv_tensors::dense(pairs);
  }
};

int report(const towpath::error& failure) {
  std::cerr << "error: " << failure.message << '\n';
  return 1;
}

} // namespace

int main(int argc, char** argv) {
  std::vector<towpath::token_id> prompt(max_tokens);
  std::iota(prompt.begin(), prompt.end(), 0);
  auto longer_prompt = prompt;
  longer_prompt.back() = 7;
  prompt.resize(100);
  engine_memory computed;
  std::iota(computed.values.begin(), computed.values.end(), 1.0F);
  engine_memory reused;

  const towpath::kv_model model{.name = "org/name",
                                .revision = "main",
                                .type = towpath::dtype::f32,
                                .block_tokens = 16,
                                .layers = {layers, {heads, head_size, head_size}}};
  auto cache = argc > 1 ? towpath::kv_cache::connect(argv[1], model)
                        : towpath::kv_cache::embed({.memory = 64 << 20}, model);
  if (!cache)
    return report(cache.error());

  auto storing = cache->store_async(*cache->keys(prompt), computed.tensors());
  if (const auto counts = storing.wait(); !counts)
    return report(counts.error());

  const auto blocks = cache->load(*cache->keys(longer_prompt), reused.tensors());
  if (!blocks)
    return report(blocks.error());
  std::cout << "reused " << *blocks * model.block_tokens << " tokens\n";

  const bool same = std::equal(computed.values.begin(), computed.values.begin() + 96 * head_size,
                               reused.values.begin());
  return *blocks == 6 && same ? 0 : 1;
}
