#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/core/ids.hpp>
#include <towpath/core/time.hpp>
#include <towpath/kv/kv_keys.hpp>
#include <towpath/kv/kv_tensors.hpp>
#include <towpath/kv/stop_reason.hpp>

namespace towpath {

namespace kv {
struct call_gpus;
struct node_places;
} // namespace kv

/// The calls of `kv_cache`, which documents each, and those that `kv_pools` makes of transfers.
enum class kv_verb {
  lookup,
  contains,
  is_being_stored,
  remove,
  pin,
  load,
  allocate,
  store,
  flush,
  /// Has `to_tier` hold the leading cached blocks.
  place,
  /// From the pages of `source` to those of `tensors`, with no node involved.
  copy,
  /// Ends once all ranks of `group` have joined and acknowledged. `keys` name the model.
  join,
  find_holders,
  note_stop,
  // The rest are internal.
  watch,
  find_places,
};

/// One batched call, as data.
struct kv_call {
  kv_verb verb = kv_verb::lookup;
  kv_keys keys;
  /// For `load` and `store`. The memory must stay valid until the call has ended.
  kv_tensors tensors;
  /// Instead of `keys`: for `load`, one from `pin`; for `store`, one from `allocate`.
  lease_id lease{};
  duration timeout = default_timeout;
  backend_choice backends = backend_choice::current();
  /// For `load` and `place`: the tier that must have the blocks. Empty means any.
  std::string from_tier;
  /// For `store` and `place`: the tier that has the blocks once the call has ended.
  std::string to_tier;
  kv_tensors source;
  std::string group;
  /// If set, bytes move layer by layer, and this runs after each on the thread that copies.
  std::function<void(std::size_t layer)> on_layer;
  /// If set, it stands for the `stream` of every tensor on a GPU.
  std::optional<std::uintptr_t> stream;
  /// Internal.
  std::shared_ptr<const kv::call_gpus> gpus;
  /// For `note_stop`.
  stop_reason stop{};
  /// Internal.
  std::uint64_t cursor = 0;
};

/// A node that has a request's leading blocks.
struct kv_holder {
  std::string address;
  std::size_t blocks = 0;
};

/// Where a lookup found a block. A node of the first release does not name its tiers.
enum class kv_source : std::uint8_t { unknown, memory, disk, s3, other_node };

struct kv_outcome {
  /// How many blocks were found, removed, pinned, loaded, allocated or stored.
  std::size_t blocks = 0;
  /// For `allocate` and `store`: blocks that are cached already, or that another client is storing.
  std::size_t skipped = 0;
  /// For `allocate` and `store`: blocks for which there was no room.
  std::size_t refused = 0;
  /// For `contains` and `is_being_stored`: an answer for each key.
  std::vector<bool> flags;
  /// For `pin` and `allocate`.
  lease_id lease{};
  /// For `find_holders`.
  std::vector<kv_holder> holders;
  /// For `lookup`: one for each block that was found.
  std::vector<kv_source> sources;
  /// Internal.
  std::shared_ptr<const kv::node_places> places{};
};

} // namespace towpath
