#pragma once

#include <towpath/kv/medium.hpp>
#include <towpath/kv/protocol.hpp>

// What the leader and a slow tier say to each other. Bytes move between that tier and the arena.
namespace towpath::kv {

enum class storage_verb : std::uint8_t {
  write,
  read,
  /// Makes the writes and erasures that have ended outlive this process. It also shows whether the
  /// tier works.
  sync,
  /// As `sync`, and through the device's own cache.
  flush,
  list,
  /// Removes the blocks of other nodes that a purge takes.
  purge,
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
  /// For `purge`.
  purge_filter filter;
  /// For `list`, if set. It says which blocks are to stay, and runs on the tier's thread.
  std::function<std::vector<bool>(const inventory&)> choose{};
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
  std::vector<bool> kept;
  /// For `purge`.
  std::uint64_t purged = 0;
  /// What the tier can hold now, in the units of its `footprint`.
  std::uint64_t capacity = 0;
};

/// How the answer to a lookup names a block's tier. Clients read `absent` there as `unknown`.
constexpr block_state lookup_state(kv_source source) {
  return source == kv_source::disk ? block_state::on_disk
         : source == kv_source::s3 ? block_state::in_s3
                                   : block_state::absent;
}

} // namespace towpath::kv
