#pragma once

#include <towpath/transports/frame_stream.hpp>
#include <towpath/transports/tcp/stream.hpp>

#include <memory>
#include <mutex>

namespace towpath::tcp {

/// The connection that carries a channel's frames. A sender writes straight to the socket, and one
/// thread reads and writes what did not fit.
class frame_link {
public:
  frame_link(std::shared_ptr<stream> connection, bool inviter);

  /// Thread-safe.
  status send(const frame& content);

  /// Delivers frames until the connection ends, and returns why it did.
  error run(const std::function<void(frame)>& deliver);

private:
  status flush();
  status turn(const std::function<void(frame)>& deliver);

  std::shared_ptr<stream> connection_;
  bool inviter_;
  unique_fd wake_;
  std::mutex mutex_;
  frame_encoder outbox_;
  frame_decoder inbox_;
  byte_buffer buffer_;
};

} // namespace towpath::tcp
