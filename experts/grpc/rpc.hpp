#pragma once

#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <functional>
#include <map>
#include <memory>

// Unary gRPC calls of plain bytes, on sockets that the caller has opened. All handlers run on one
// thread that the process shares, and must not block.
namespace towpath::detail::experts::rpc {

/// The values of a repeated key are joined with commas.
using metadata = std::map<std::string, std::string>;

using message_handler = std::function<void(result<std::string>)>;

/// Looks for the library without loading it, which would slow every start.
std::optional<std::string> why_missing();

/// One connection. It never reconnects, so all its answers are from one process.
class client {
public:
  static result<std::unique_ptr<client>> over(unique_fd socket, const std::string& authority,
                                              std::size_t max_reply_bytes);

  virtual ~client() = default;

  /// `done` runs once, by the deadline. `unreachable` means that the connection is of no more use.
  virtual void call(const char* method, std::string request, const metadata& fields,
                    time_point deadline, message_handler done) = 0;
};

/// A call that a server has taken. The client's deadline cancels it.
class served_call {
public:
  virtual ~served_call() = default;

  /// Called once, first. `on_end` runs when the reply has left, or the call was cancelled.
  virtual void watch(std::function<void()> on_end) = 0;

  virtual void receive(message_handler done) = 0;

  /// Called at most once.
  virtual void finish(result<std::string> reply, const metadata& reply_fields) = 0;

  /// Ends it in whatever state it is.
  virtual void cancel(const error& reason) = 0;

  std::string method;
  metadata fields;
};

class server {
public:
  using call_handler = std::function<void(std::shared_ptr<served_call>)>;

  struct limits {
    std::size_t request_bytes;
    /// Of requests that are still arriving. Beyond it, calls are cancelled.
    std::size_t buffered_bytes;
    std::size_t calls_per_connection;
  };

  static result<std::unique_ptr<server>> start(const limits& most, call_handler on_call);

  /// Gives replies a moment to leave, and then drops all connections. It is not for a handler.
  virtual ~server() = default;

  virtual void adopt(unique_fd socket) = 0;
};

} // namespace towpath::detail::experts::rpc
