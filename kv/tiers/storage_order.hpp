#pragma once

#include <towpath/core/time.hpp>
#include <towpath/kv/protocol.hpp>

#include <functional>

// What the leader and a slow tier say to each other. Bytes move between that tier and the arena.
namespace towpath::kv {

/// A tier's name for one stored copy of a block. Zero is none.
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

/// All that a tier holds, oldest first.
struct inventory {
  std::vector<block_space> spaces;
  std::vector<stored_block> blocks;
};

enum class storage_verb : std::uint8_t {
  write,
  read,
  /// Makes the writes and erasures that have ended outlive this process. It also shows whether the
  /// tier works.
  sync,
  /// As `sync`, and through the device's own cache.
  flush,
  list,
};

struct storage_order {
  storage_verb verb = storage_verb::sync;
  /// Takes effect before this and all later orders, even if they fail.
  std::vector<record_id> erase;
  block_space space;
  std::vector<stored_block> blocks;
  /// For `write`: those of all cells, for each block.
  std::vector<std::uint64_t> checksums;
  /// Where the blocks are, or are to go. A write has no lease on them, and checks their guards.
  location_list memory;
};

enum class block_outcome : std::uint8_t {
  /// The report's `outcome` says why.
  failed,
  done,
  /// The memory tier reused the bytes first.
  superseded,
  no_room,
  /// The tier's format cannot hold it.
  unfit,
  damaged,
};

struct storage_report {
  status outcome;
  std::vector<block_outcome> blocks;
  /// For `write`.
  std::vector<record_id> records;
  /// For `read`: as in a write's order.
  std::vector<std::uint64_t> checksums;
  /// For `list`.
  inventory found;
  /// What the tier can hold now, in the units of its `footprint`.
  std::uint64_t capacity = 0;
};

/// How the leader should use a slow tier.
struct medium_traits {
  std::string name;
  /// What a block takes of the capacity.
  std::uint64_t (*footprint)(const block_space&) = nullptr;
  /// An order has at least one block, and otherwise stays within these.
  std::uint64_t bytes_per_order = 0;
  std::size_t blocks_per_order = 1;
  /// For reads, and as many again for writes.
  unsigned orders_in_flight = 1;
  /// So that a large purge is not taken for a hang.
  std::size_t erasures_per_order = SIZE_MAX;

  /// Set if clients may read the medium's files themselves. It adds where a block lies, and its
  /// cells' checksums, and is false if it is gone. It does not block.
  std::function<bool(record_id, file_locations&, std::vector<std::uint64_t>& checksums)> locate;

  /// With one `sync` and one `flush`.
  unsigned max_orders() const { return 2 * orders_in_flight + 2; }
};

} // namespace towpath::kv
