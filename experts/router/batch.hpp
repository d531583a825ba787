#pragma once

#include <towpath/core/tensor_view.hpp>
#include <towpath/experts/protocol.hpp>

#include <functional>

namespace towpath::detail::experts {

/// One call's tensors, with any strides.
struct token_batch {
  std::uint32_t layer = 0;
  /// [tokens, hidden]
  tensor_view x;
  /// [tokens, top k]
  tensor_view expert_ids;
  tensor_view weights;
  /// [tokens, hidden]. It may be `x` itself.
  tensor_view out;

  /// If set, the router calls it instead of `combine`.
  std::function<status(std::size_t, std::size_t, std::span<const std::byte* const>)>
      combine_elsewhere;

  /// Checks all that needs no look at the values.
  status validate_tensors(const model_identity& model) const;

  /// The rest assume that this has passed, and that the tensors are on the CPU.
  status validate(const model_identity& model) const;

  std::size_t tokens() const { return x.shape[0]; }
  std::size_t top_k() const { return expert_ids.shape[1]; }
  std::int64_t expert_at(std::size_t token, std::size_t choice) const;
  float weight_at(std::size_t token, std::size_t choice) const;

  void copy_token(std::size_t token, std::byte* into) const;

  /// Weights and sums each token's rows in FP32, in top-k order. `rows` has those of `count`
  /// tokens from `first_token` on, and null for a slot with no expert.
  void combine(std::size_t first_token, std::size_t count,
               std::span<const std::byte* const> rows) const;
};

} // namespace towpath::detail::experts
