#pragma once

#include <towpath/transports/arena.hpp>
#include <towpath/transports/tcp/data_protocol.hpp>

#include <mutex>

// The inviter's end of a data connection.
namespace towpath::tcp {

/// A tensor that may be read until it is withdrawn.
class exposed_tensor {
public:
  explicit exposed_tensor(tensor_view tensor) : tensor_(std::move(tensor)) {}

  /// Returns once nothing is reading the memory, which is never longer than one system call.
  void withdraw();

  task<status> send(stream& connection, byte_range range, const waiter& waits);

private:
  result<bool> send_some(stream& connection, std::span<iovec>& runs, bool lends,
                         running_checksum* sum);

  tensor_view tensor_;
  std::atomic<bool> withdrawn_{false};
  std::mutex reading_;
};

using tensor_finder = std::function<std::shared_ptr<exposed_tensor>(std::uint64_t region)>;

/// Serves one request. `exported` may be null.
task<status> serve_request(stream& connection, const arena* exported, const tensor_finder& find,
                           const waiter& waits);

} // namespace towpath::tcp
