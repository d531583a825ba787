#pragma once

#include <towpath/kv/tiers/storage_order.hpp>
#include <towpath/transports/arena.hpp>

#include <sys/uio.h>

namespace towpath::kv {

/// What a slow tier keeps its blocks on. Thread-safe, and free of CAF; `spawn_storage_tier` makes
/// an actor of it. Only `erase`, `capacity` and `interrupt` are sure not to block.
class medium {
public:
  virtual ~medium() = default;

  virtual medium_traits traits() const = 0;
  virtual std::uint64_t capacity() const = 0;

  /// Called until it succeeds once, and before any write.
  virtual result<inventory> list(time_point deadline) = 0;

  virtual void erase(std::span<const record_id> records) = 0;

  /// `report` comes with room for each block, and with all of them `failed`.
  virtual status write(const storage_order& order, const arena& memory, storage_report& report) = 0;
  virtual status read(const storage_order& order, const arena& memory, storage_report& report) = 0;

  virtual status sync(bool through_device_cache) = 0;

  /// Has calls that wait for a network fail soon, and all later ones.
  virtual void interrupt() {}
};

/// Carries out all of `order` but its erasures.
storage_report carry_out(medium& store, const storage_order& order, const arena& memory);

/// The bytes of each of `order`'s blocks, with no padding.
std::vector<std::vector<iovec>> pieces_of(const storage_order& order, const arena& memory);

/// Whether the bytes at `place` are still the block that the leader meant.
bool is_current(const location& place, const arena& memory);

std::uint64_t checksum_of_pieces(std::span<const iovec> pieces);

} // namespace towpath::kv
