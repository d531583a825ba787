#pragma once

#include <towpath/core/units.hpp>

#include <algorithm>

namespace towpath::detail::experts {

inline constexpr std::uint32_t max_layers = 4096;
/// Of all layers together.
inline constexpr std::uint32_t max_experts = 1U << 18U;
/// For the hidden and the intermediate size.
inline constexpr std::uint32_t max_width = 1U << 17U;
inline constexpr std::uint32_t max_top_k = 64;
inline constexpr std::uint32_t max_replicas = 16;

/// The id that engines write for padding. Its slot is skipped, and no host is asked for it.
inline constexpr std::int64_t no_expert = -1;

/// Of one call's activations.
inline constexpr std::uint64_t max_batch_bytes = gib;

/// The rows and the tokens of one frame, which bound a host's memory. A larger call goes in several
/// rounds. The rows are also those of one batch on a host.
constexpr std::size_t max_rows(std::uint32_t hidden, std::size_t value_bytes) {
  return std::max<std::size_t>(16 * mib / (std::max(hidden, 512U) * value_bytes), max_top_k);
}

constexpr std::size_t max_tokens(std::uint32_t hidden) {
  return 4 * mib / (std::max(hidden, 512U) * sizeof(float));
}

} // namespace towpath::detail::experts
