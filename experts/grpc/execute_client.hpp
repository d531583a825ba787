#pragma once

#include <towpath/experts/grpc/rpc.hpp>

#include <deque>
#include <mutex>
#include <span>

namespace towpath::detail::experts {

/// Sends Execute calls in order, a few at a time. Expert Kit's worker refuses those for which it
/// has no place, and it may have only two.
class execute_client : public std::enable_shared_from_this<execute_client> {
public:
  struct call {
    std::string request;
    rpc::metadata fields;
    time_point deadline;
    /// A call that is no longer needed when its turn comes ends as `cancelled`.
    std::function<bool()> is_needed;
    /// It runs once, unless the client is destroyed first. The span lasts until it returns.
    std::function<void(const result<std::span<const std::byte>>&)> done;
  };

  explicit execute_client(std::shared_ptr<rpc::client> connection)
      : connection_(std::move(connection)) {}

  void submit(call fresh);

private:
  void send_waiting();
  void on_reply(const std::shared_ptr<call>& sent, const result<std::string>& reply);

  std::shared_ptr<rpc::client> connection_;

  /// It is not held while a call is sent, or while its functions run.
  std::mutex mutex_;
  std::deque<std::shared_ptr<call>> waiting_;
  std::size_t in_flight_ = 0;
};

} // namespace towpath::detail::experts
