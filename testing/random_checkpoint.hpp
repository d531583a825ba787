#pragma once

#include <towpath/experts/checkpoint/safetensors.hpp>

namespace towpath::detail::experts {

struct random_model {
  std::uint32_t layers = 1;
  std::uint32_t experts = 8;
  std::uint32_t hidden = 64;
  std::uint32_t intermediate = 32;
  std::uint64_t seed = 1;
};

/// A Qwen3-MoE checkpoint in bfloat16, whose weights are computed as they are read. For the
/// benchmark and the simulator.
file_opener random_checkpoint(const random_model& model);

/// Writes its files into `folder`.
status save_checkpoint(const file_opener& source, const std::string& folder);

} // namespace towpath::detail::experts
