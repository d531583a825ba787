#pragma once

#include <towpath/core/os/task.hpp>
#include <towpath/transports/arena_ranges.hpp>

namespace towpath {

/// A way to a peer's arena that may suspend. Each `begin` is followed by calls of `carry` for all
/// the bytes of its ranges, in order.
class range_carrier {
public:
  virtual ~range_carrier() = default;

  /// Whether a read of records may be carried in several parts, while the peer sends the next.
  /// Everything else is carried by one call.
  virtual bool streams_reads() const = 0;

  /// All of `ranges` are in `part`, and they live until their bytes have been carried.
  virtual task<status> begin(transfer_direction direction, arena_part part,
                             std::span<const remote_range> ranges) = 0;
  virtual task<status> carry(std::span<std::byte> local) = 0;
};

/// `ranged_transfer` as a coroutine.
task<result<transfer_report>> transfer_by_ranges(const arena_shape& remote,
                                                 const transfer_request& request,
                                                 range_carrier& carrier,
                                                 const std::function<bool()>& stopped);

} // namespace towpath
