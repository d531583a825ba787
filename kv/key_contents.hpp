#pragma once

#include <towpath/kv/kv_keys.hpp>

namespace towpath {

struct kv_keys::contents {
  std::vector<block_key> blocks;
  bool chained = true;
  std::optional<block_key> parent;
  std::string model;
  std::string revision;
  std::string tenant;
  /// Of the model that the keys were made for, as `kv::shape_digest` gives it.
  block_key shape;
  std::uint32_t group = 0;
};

namespace kv {

/// Covers the dtype, the block size and the layers.
block_key shape_digest(const kv_model& model);

/// Whether a block is of a model with several groups, where only a whole chain gives a hit. The key
/// itself says so, and thereby tells every tier and node.
bool needs_descendants(const block_key& key);

} // namespace kv
} // namespace towpath
