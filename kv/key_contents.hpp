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
};

namespace kv {

/// Covers the dtype, the block size and the layers.
block_key shape_digest(const kv_model& model);

} // namespace kv
} // namespace towpath
