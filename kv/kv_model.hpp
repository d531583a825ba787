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
  /// Keeps one opaque state for a whole prefix. Its tensors have the shape of a single token's, and
  /// its block is the state after the last token that the block's key covers.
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
  /// Layers of different groups are in different blocks, so that each can be kept for other
  /// positions; see `kv_keys::of_group`. State-space layers that name none are in group 1.
  std::uint32_t group = 0;
  /// The pipeline stage that computes it.
  std::uint32_t stage = 0;

  std::uint32_t group_number() const {
    return group == 0 && kind == layer_kind::state_space ? 1 : group;
  }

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

  /// The size of one block of group 0, or of another group, all ranks together.
  std::uint64_t block_bytes() const;
  std::uint64_t block_bytes(std::uint32_t group) const;
};

/// Which of a model's heads a client has. Each rank has an equal, consecutive share; with more
/// ranks than heads, neighbouring ranks have the same head.
struct kv_rank {
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
};

} // namespace towpath
