#pragma once

#include <towpath/core/ids.hpp>
#include <towpath/core/time.hpp>

#include <cstdint>

namespace towpath {

enum class credit_kind {
  /// Each credit is one of the numbers below `capacity`.
  ids,
  /// Each credit is one slot of `unit` bytes, in an arena of `capacity` bytes.
  slots,
  /// Each credit is a range of any size, rounded up to `unit`, in an arena of `capacity` bytes.
  ranges,
};

struct credit_pool_config {
  credit_kind kind = credit_kind::ids;
  std::uint64_t capacity = 0;
  std::uint64_t unit = 1;
  /// The most of `capacity` that one holder may have. Zero means all of it.
  std::uint64_t holder_limit = 0;
  /// More requests than this are refused instead of queued.
  std::size_t queue_limit = 65536;
  /// A holder that is silent for this long counts as hung.
  duration lease_timeout = std::chrono::seconds{3};
};

/// What becomes of a credit whose holder hangs.
enum class when_hung {
  /// It returns to the pool. Right for a holder that only reads.
  revoke,
  /// It stays out of use until the holder answers or dies. Right for one that may still write.
  quarantine,
};

struct credit {
  lease_id lease{};
  /// The id, or the offset into the arena.
  std::uint64_t position = 0;
  std::uint64_t size = 0;
};

struct credit_pool_stats {
  std::uint64_t used = 0;
  std::uint64_t quarantined = 0;
  std::size_t leases = 0;
  std::size_t waiting = 0;
};

} // namespace towpath
