#pragma once

#include <towpath/transports/arena.hpp>
#include <towpath/transports/shm/frame_pipe.hpp>

#include <mutex>

namespace towpath::shm {

/// An open channel: its rings, and the socket that wakes the peer and tells of its death.
/// Thread-safe. Transfers hold it, so the peer sees it close only when none is running.
class link {
public:
  link(unique_fd socket, shared_file rings, frame_pipe::end which, std::shared_ptr<arena> remote,
       unique_fd remote_file = {});
  link(const link&) = delete;
  link& operator=(const link&) = delete;
  ~link();

  int socket() const { return socket_.get(); }

  /// Readable once the peer's process has ended. Negative if that cannot be watched.
  int peer_process() const { return peer_process_.get(); }

  /// Zero if the peer is in a process namespace that we cannot see.
  pid_t peer_id() const { return peer_id_; }

  bool invited_peer() const { return which_ == frame_pipe::end::inviter; }

  /// The inviter's arena. Null on its own side, or if it exports none.
  const arena* remote() const { return remote_.get(); }

  /// The file of that arena's bytes. Negative unless this side may borrow from it.
  int remote_file() const { return remote_file_.get(); }

  status send(frame content);

  /// Moves bytes both ways, and returns the next whole frame if there is one.
  result<std::optional<frame>> pump();

  /// Whether `pump` would move anything.
  bool has_work();

  void set_asleep(bool asleep);

  /// Reads away the peer's wake-ups. False once the peer has closed.
  bool drain_socket();

  /// Asks the peer to close, and goes on listening for it.
  void hang_up();

private:
  bool may_read() const;
  void wake_peer_if_needed();

  unique_fd socket_;
  unique_fd peer_process_;
  pid_t peer_id_;
  shared_file rings_;
  frame_pipe::end which_;
  std::shared_ptr<arena> remote_;
  unique_fd remote_file_;
  std::mutex mutex_;
  frame_pipe pipe_;
};

} // namespace towpath::shm
