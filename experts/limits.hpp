#pragma once

#include <towpath/core/units.hpp>

namespace towpath::moe {

inline constexpr std::uint32_t max_layers = 4096;
/// Of all layers together.
inline constexpr std::uint32_t max_experts = 1U << 18U;
/// For the hidden and the intermediate size.
inline constexpr std::uint32_t max_width = 1U << 17U;
inline constexpr std::uint32_t max_top_k = 64;
inline constexpr std::uint32_t max_replicas = 16;

/// Of one call's activations.
inline constexpr std::uint64_t max_batch_bytes = gib;

/// The rows of one frame, and of one batch on a host. A larger call goes in several rounds.
constexpr std::size_t max_rows(std::uint32_t hidden) {
  return 32 * mib / (std::max<std::uint64_t>(hidden, 512) * sizeof(float));
}

} // namespace towpath::moe
