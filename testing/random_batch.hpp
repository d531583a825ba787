#pragma once

#include <towpath/experts/router/batch.hpp>
#include <towpath/experts/weights/floats.hpp>

#include <algorithm>
#include <numeric>
#include <random>

namespace towpath::detail::experts {

/// Seeded tokens and routing with the memory for their result, for the benchmark and the simulator.
struct random_batch {
  random_batch(const model_identity& model, std::int64_t tokens, std::int64_t top_k, dtype type,
               std::uint64_t seed)
      : x(tokens * model.hidden * size_of(type)), out(x.size()), weights(tokens * top_k) {
    std::mt19937_64 random{seed};
    const auto number = [&random] { return static_cast<float>(random() % 4096) / 2048 - 1; };
    std::vector<float> values(tokens * model.hidden);
    std::ranges::generate(values, number);
    std::ranges::generate(weights, number);
    narrow(values, type, x.data());
    std::vector<std::int32_t> all(model.experts_per_layer);
    std::iota(all.begin(), all.end(), 0);
    for (std::int64_t token = 0; token < tokens; ++token)
      for (std::size_t choice = 0; std::cmp_less(choice, top_k); ++choice) {
        std::swap(all[choice], all[choice + random() % (all.size() - choice)]);
        ids.push_back(all[choice]);
      }
    views = {model.layers[random() % model.layers.size()],
             tensor_view::contiguous(x.data(), type, {tokens, model.hidden}),
             tensor_view::contiguous(ids.data(), dtype::i32, {tokens, top_k}),
             tensor_view::contiguous(weights.data(), dtype::f32, {tokens, top_k}),
             tensor_view::contiguous(out.data(), type, {tokens, model.hidden})};
  }

  random_batch(random_batch&&) = default;

  byte_buffer x;
  byte_buffer out;
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
  token_batch views;
};

} // namespace towpath::detail::experts
