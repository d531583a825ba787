#pragma once

#include <towpath/transports/ranged_transfer.hpp>
#include <towpath/transports/tcp/stream.hpp>

#include <mutex>

// A connection that carries bytes. The dialer asks for a read or a write, and the inviter's thread
// serves it straight from or to the memory in question. A checksum follows the bytes. After any
// failure the connection is out of step, and must be dropped.
namespace towpath::tcp {

/// A tensor that may be read until it is withdrawn.
class exposed_tensor {
public:
  explicit exposed_tensor(tensor_view tensor) : tensor_(std::move(tensor)) {}

  /// Returns once nothing is reading the memory, which is never longer than one system call.
  void withdraw();

  status send(stream& connection, byte_range range);

private:
  tensor_view tensor_;
  std::atomic<bool> withdrawn_{false};
  std::mutex reading_;
};

using tensor_finder = std::function<std::shared_ptr<exposed_tensor>(std::uint64_t region)>;

/// Serves one request. `exported` may be null.
status serve_request(stream& connection, const arena* exported, const tensor_finder& find);

status request_pull(stream& connection, const pull_request& request, const stop_check& stopped);

/// Writes records, or reads guards.
status request_ranges(stream& connection, transfer_direction direction,
                      std::span<const remote_range> ranges, std::span<std::byte> local,
                      const stop_check& stopped);

/// No checksum follows these bytes, since the reader compares those that the records were stored
/// with.
status stream_records(stream& connection, std::span<const remote_range> ranges,
                      const std::function<status(const byte_source&)>& consume,
                      const stop_check& stopped);

} // namespace towpath::tcp
