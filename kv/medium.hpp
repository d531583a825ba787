#pragma once

#include <towpath/core/time.hpp>
#include <towpath/kv/block_space.hpp>
#include <towpath/kv/kv_keys.hpp>
#include <towpath/kv/storage_settings.hpp>

#include <functional>

#include <sys/uio.h>

// What a storage tier implements, and how it is registered. Most tiers should derive from
// `object_medium`, which implements `medium` on four plain calls. docs/kv-tiers.md has an example.
namespace towpath {

enum class kv_source : std::uint8_t;

namespace kv {

struct file_locations;

/// A medium's own number for one stored copy of a block. It may change with a restart. Zero is
/// none.
enum class record_id : std::uint64_t {};

struct stored_block {
  block_key key;
  /// All zero for none.
  block_key parent;
  wall_time written_at;
  record_id record{};
  /// In an inventory, an index into its `spaces`.
  std::uint32_t space = 0;
};

/// All that a medium holds, oldest first.
struct inventory {
  std::vector<block_space> spaces;
  std::vector<stored_block> blocks;
};

enum class block_outcome : std::uint8_t {
  /// The call's status says why.
  failed,
  done,
  /// For a write: `is_current` was false.
  superseded,
  /// For a write: the node evicts other blocks, and tries again.
  no_room,
  /// For a write: the medium's format cannot hold it.
  unfit,
  /// For a read: it is damaged or gone.
  damaged,
  /// For a read from a shared medium: it is gone, which another node may have done.
  gone,
};

/// What a medium stores with a block's bytes, and gives back with them. The node computes it before
/// a write and verifies it after a read, so wrong bytes are a miss.
struct block_checksums {
  block_key key;
  std::uint64_t whole = 0;
  std::span<std::uint64_t> cells;
};

/// One block on its way to or from a medium.
struct block_io {
  /// A write sets its `record`.
  stored_block block;
  /// Where its bytes are, or are to go.
  std::vector<iovec> pieces;
  block_checksums checksums;
  /// For a write. Memory may be reused at any time, and this tells whether it still holds the
  /// block. A medium that does not ask, once it has taken the bytes, may store a block that is a
  /// miss.
  std::function<bool()> is_current;
  block_outcome outcome = block_outcome::failed;
};

} // namespace kv

/// How the node should use a medium. An order is one call of `read` or `write`.
struct medium_traits {
  /// The tier's name. Empty means the one that it was registered under.
  std::string name;
  /// What lookups report for its blocks. The default is `unknown`.
  kv_source source{};
  /// What a block takes of the tier's size.
  std::uint64_t (*footprint)(const kv::block_space&) noexcept =
      [](const kv::block_space& space) noexcept { return space.block_bytes; };
  /// An order has at least one block, and otherwise stays within these.
  std::uint64_t bytes_per_order = 0;
  std::size_t blocks_per_order = 1;
  /// For reads, and as many again for writes. Each has a thread.
  unsigned orders_in_flight = 1;
  /// So that a large purge is not taken for a hang.
  std::size_t erasures_per_order = SIZE_MAX;

  /// Internal. Set if clients may read the medium's files themselves. It adds where a block lies,
  /// and its cells' checksums, and is false if it is gone. It does not block.
  std::function<bool(kv::record_id, kv::file_locations&, std::vector<std::uint64_t>& checksums)>
      locate;

  /// Set if several nodes may write to the medium, to a name that is the same on all of them. The
  /// node then calls `list` every few seconds, and holds all nodes' blocks together to its size.
  std::string shared_as{};

  /// Internal. With one `sync`, one `flush`, and one `purge` or `list`.
  unsigned max_orders() const { return 2 * orders_in_flight + 3; }
};

/// What a tier below memory keeps its blocks on. The node keeps the index, evicts, and stays within
/// the tier's size.
///
/// Calls come from several threads at once. All may block but `capacity`, `erase` and `interrupt`.
/// After an error or an exception, the node passes the tier over until a `sync` succeeds.
class medium {
public:
  virtual ~medium() = default;

  /// Asked once.
  virtual medium_traits traits() const { return {}; }

  /// What it can hold now, if that is less than the tier's size.
  virtual std::uint64_t capacity() const { return UINT64_MAX; }

  /// Called until it succeeds once, and before any write. At the node's start, the errors
  /// `invalid_argument`, `unauthenticated` and `protocol` stop the node. A shared medium is
  /// listed again beside other calls, and must then give each block the record that it had.
  virtual result<kv::inventory> list(time_point deadline) = 0;

  /// These set each block's `outcome`. The pieces are theirs only until they return.
  virtual status write(const kv::block_space& space, std::span<kv::block_io> blocks) = 0;
  virtual status read(const kv::block_space& space, std::span<kv::block_io> blocks) = 0;

  /// A read of one of these may still be under way.
  virtual void erase(std::span<const kv::record_id> records) = 0;

  /// Makes the writes and erasures that have ended outlive this process, or even a power loss.
  virtual status sync(bool through_device_cache) = 0;

  /// For a medium that several nodes write to. Once a purge has erased the blocks that this node
  /// knows, this removes the others of the namespaces that it `takes`, and returns their number.
  virtual result<std::uint64_t> purge(const std::function<bool(const kv::block_space&)>& takes);

  /// The node is stopping: calls that wait for a network should fail soon, and all later ones.
  virtual void interrupt() {}
};

inline result<std::uint64_t> medium::purge(const std::function<bool(const kv::block_space&)>&) {
  return std::uint64_t{0};
}

/// A kind of tier, which a node's settings can then ask for by name.
struct tier_type {
  /// Lower-case letters, digits and underscores.
  std::string name;
  /// The keys of its own settings. Any other is refused. `key` also allows `key.anything`.
  std::vector<std::string> keys;
  /// Runs when a node starts. An error or an exception stops the start.
  std::function<result<std::shared_ptr<medium>>(const tier_settings&)> open;
  /// Optional. It checks the settings with no I/O, before any tier is opened.
  std::function<status(const tier_settings&)> check;
  /// Loads try the tier with the highest first. The disk has 50, and S3 has 10.
  int priority = 30;
  /// Optional. A folder that lasts as long as the tier's blocks, and exists once the tier is open.
  /// The node keeps its list of purges there, in files whose names start with `towpath.`.
  std::function<std::string(const tier_settings&)> state_folder;
};

/// Adds it to the global registry, as a backend of the kind "tier".
status register_tier(tier_type type);

} // namespace towpath
