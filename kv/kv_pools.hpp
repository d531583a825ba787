#pragma once

#include <towpath/kv/kv_call.hpp>

#include <map>

namespace towpath {

/// Paged tensors of an engine's own, which act as one more tier.
struct kv_pool {
  /// What transfers call it.
  std::string name = "device";
  /// One for each layer, or one in all for `fully_contiguous`. They have this rank's heads, which
  /// may share an axis with their size.
  std::vector<tensor_view> tensors;
  /// May be left out only if a single layout fits the shapes.
  std::optional<paged_layout> layout;
  /// Pages of the model's `block_tokens` each.
  std::int64_t blocks = 0;
  /// Held for as long as the pool is registered.
  std::shared_ptr<void> owner;
  /// The group of the model's layers that it holds. A page of a group of states is one state.
  std::uint32_t group = 0;
};

/// Blocks to copy from one tier to another. A pool's blocks go by id, and a node's by key.
struct kv_transfer_order {
  /// Each is the name of a pool or of a node's tier. An empty `from` is whichever tier has the
  /// block, and an empty `to` is memory, with the slower tiers following.
  std::string from;
  std::string to;
  kv_keys keys;
  std::vector<std::int64_t> from_blocks;
  std::vector<std::int64_t> to_blocks;
  duration timeout = default_timeout;
  /// If false, it copies block by block, and all layers are done together.
  bool by_layer = true;
  /// For a pool on a GPU: the stream to follow, if it is not the one that its tensors name.
  std::optional<std::uintptr_t> stream;
};

/// One rank's registered pools. It turns transfers into calls for a `kv_client_actor`.
class kv_pools {
public:
  static result<kv_pools> create(const kv_model& model, kv_rank rank, std::vector<kv_pool> pools,
                                 std::uint32_t stage = 0);

  /// Also checks with the backend registry that the tier takes the pool's kind of memory.
  result<kv_call> call_for(const kv_transfer_order& order) const;

  /// Of group 0, or of the group that a transfer moves.
  std::size_t layers() const { return layers_; }
  std::size_t layers(const kv_transfer_order& order) const;

private:
  struct registered {
    kv_tensors tensors;
    std::shared_ptr<void> owner;
    kv_keys no_keys;
  };

  std::map<std::string, registered> pools_;
  std::size_t layers_ = 0;
};

} // namespace towpath
