#pragma once

#include <towpath/transports/arena.hpp>
#include <towpath/transports/rdma/queue_pair.hpp>

#include <atomic>
#include <deque>

namespace towpath::rdma {

/// How a dialer reaches the inviter's arena.
struct arena_keys {
  arena_shape shape;
  std::uint64_t bytes_address = 0;
  std::uint64_t guards_address = 0;
  std::uint32_t bytes_key = 0;
  std::uint32_t guards_key = 0;
};

/// One channel's life. Its endpoints are exchanged over a TCP channel, which stays open to tell
/// each side when the other has gone, or has seen the link fail.
class session {
public:
  session(std::shared_ptr<device> card, transport& side, channel_id channel, bool inviter,
          arena_keys exported)
      : card_(std::move(card)), side_(side), channel_(channel), inviter_(inviter), keys_(exported) {
  }

  /// The side channel's events.
  void on_side_frame(const frame& content);
  void on_side_closed(const error& reason);

  /// Frames that were sent before still get a moment to arrive.
  void end(const error& reason);

  /// Connects, calls `opened`, and delivers frames. Returns why it ended, once the card has let go.
  error run(const std::function<void()>& opened, const std::function<void(frame)>& deliver);

  /// Fails unless the channel is open.
  result<std::shared_ptr<queue_pair>> pair();

  /// The inviter's, once the channel is open.
  const arena_keys& keys() const { return keys_; }

private:
  struct side_message;

  status connect_with_retries();
  status offer(std::uint32_t attempt);
  status accept_offers();
  result<std::shared_ptr<queue_pair>> renew_pair();
  result<side_message> next_message(time_point deadline);
  status tell(const side_message& message);
  status serve_until(queue_pair& served, const std::function<bool()>& done,
                     const std::function<void(frame)>& deliver);

  std::shared_ptr<device> card_;
  transport& side_;
  channel_id channel_;
  bool inviter_;
  arena_keys keys_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<byte_buffer> mail_;
  std::optional<error> ended_;
  std::shared_ptr<queue_pair> pair_;
  bool open_ = false;
  std::atomic<bool> peer_has_gone_{false};
};

} // namespace towpath::rdma
