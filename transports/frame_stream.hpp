#pragma once

#include <towpath/core/result.hpp>
#include <towpath/messages/frame.hpp>

#include <deque>
#include <optional>

namespace towpath {

/// Refuses a frame that is too large, and a request while `backlog` bytes wait for the peer.
status check_sendable(const frame& content, std::size_t backlog);

/// An inviter stops reading from a peer that leaves this many bytes of replies unread.
inline constexpr std::size_t unread_reply_limit = std::size_t{256} << 10U;

/// Turns frames into a stream of bytes, each with a checksum.
class frame_encoder {
public:
  status push(const frame& content);

  /// The next bytes to send. Empty when there are none.
  std::span<const std::byte> next() const;
  void advance(std::size_t sent);

  std::size_t backlog() const { return backlog_; }

private:
  std::deque<byte_buffer> queue_;
  std::size_t sent_ = 0;
  std::size_t backlog_ = 0;
};

/// The reverse. It holds no more memory than it has been fed.
class frame_decoder {
public:
  void feed(std::span<const std::byte> bytes);

  /// The next whole frame, if there is one. After a failure the stream is useless.
  result<std::optional<frame>> pop();

private:
  byte_buffer buffer_;
  std::size_t used_ = 0;
};

} // namespace towpath
