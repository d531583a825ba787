#pragma once

#include <towpath/core/dtype.hpp>
#include <towpath/core/result.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace towpath {

enum class layer_kind : std::uint8_t {
  attention = 1,
  sliding_window = 2,
  /// Has a state instead of keys and values for each token. Such a model is refused.
  state_space = 3,
};

/// What one layer keeps for each token.
struct layer_shape {
  /// Of the whole model, not of one tensor-parallel rank.
  std::uint32_t kv_heads = 0;
  std::uint32_t key_size = 0;
  /// Zero for a layer with one tensor only, such as MLA's latent.
  std::uint32_t value_size = 0;
  layer_kind kind = layer_kind::attention;
  /// In tokens, for a sliding window.
  std::uint32_t window = 0;

  bool operator==(const layer_shape&) const = default;
};

/// Everything about a model that shapes its KV bytes. All of it goes into every key.
struct kv_model {
  std::string name;
  std::string revision;
  dtype type = dtype::bf16;
  std::uint32_t block_tokens = 16;
  std::vector<layer_shape> layers;

  status validate() const;

  /// The size of one block, all ranks together.
  std::uint64_t block_bytes() const;
};

/// Which of a model's heads a client has. Each rank has an equal, consecutive share; with more
/// ranks than heads, neighbouring ranks have the same head.
struct kv_rank {
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
};

} // namespace towpath
