#pragma once

#include <towpath/experts/host/host_state.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/experts/router/batch.hpp>

namespace towpath::detail::experts {

/// A batch with no host or router in the way, which the benchmark and the simulator compare with.
/// The tokens of `x` are contiguous.
inline status forward_locally(engine& cores, const expert_map& experts, const token_batch& batch,
                              byte_buffer& scratch) {
  const auto hidden = static_cast<std::size_t>(batch.x.shape[1]);
  const auto row_bytes = hidden * size_of(row_type(batch.x.type));
  scratch.resize(batch.tokens() * batch.top_k() * row_bytes);
  std::vector<const std::byte*> tokens;
  std::vector<row_order> orders;
  std::vector<const std::byte*> rows;
  for (std::uint32_t token = 0; token < batch.tokens(); ++token) {
    tokens.push_back(static_cast<const std::byte*>(batch.x.data) +
                     token * hidden * size_of(batch.x.type));
    for (std::size_t choice = 0; choice < batch.top_k(); ++choice) {
      if (batch.expert_at(token, choice) == no_expert) {
        rows.push_back(nullptr);
        continue;
      }
      const expert_id id{batch.layer, static_cast<std::uint32_t>(batch.expert_at(token, choice))};
      orders.push_back({experts.at(id).get(), token, &scratch[rows.size() * row_bytes]});
      rows.push_back(orders.back().out);
    }
  }
  auto outcome = cores.run(batch.x.type, tokens, std::move(orders));
  batch.combine(0, batch.tokens(), rows);
  return outcome;
}

} // namespace towpath::detail::experts
