#include <towpath/transports/shm/link.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/transports/frame_stream.hpp>
#include <towpath/transports/shm/unix_socket.hpp>

#include <array>

#include <sys/socket.h>

namespace towpath::shm {

link::link(unique_fd socket, shared_file rings, frame_pipe::end which,
           std::shared_ptr<arena> remote, unique_fd remote_file)
    : socket_(std::move(socket)), peer_process_(watch_peer_process(socket_.get())),
      peer_id_(peer_pid(socket_.get())), rings_(std::move(rings)), which_(which),
      remote_(std::move(remote)), remote_file_(std::move(remote_file)),
      pipe_(rings_.data(), which) {}

link::~link() {
  // Closing is not enough if a forked child has inherited the descriptor.
  ::shutdown(socket(), SHUT_RDWR);
}

status link::send(frame content) {
  const std::lock_guard lock{mutex_};
  TOWPATH_CHECK(check_sendable(content, pipe_.backlog()));
  pipe_.push(std::move(content));
  TOWPATH_CHECK(pipe_.flush());
  wake_peer_if_needed();
  return {};
}

result<std::optional<frame>> link::pump() {
  const std::lock_guard lock{mutex_};
  TOWPATH_CHECK(pipe_.flush());
  auto next = may_read() ? pipe_.pop() : std::optional<frame>{};
  wake_peer_if_needed();
  return next;
}

bool link::has_work() {
  const std::lock_guard lock{mutex_};
  return (may_read() && pipe_.can_pop()) || pipe_.can_flush();
}

void link::set_asleep(bool asleep) {
  pipe_.set_asleep(asleep);
}

bool link::drain_socket() {
  // One packet a call: a peer rings once for each sleep, and epoll reports any that are left.
  std::array<char, 16> ignored{};
  const auto size = ::recv(socket(), ignored.data(), ignored.size(), MSG_DONTWAIT);
  return size > 0 || (size < 0 && (errno == EAGAIN || errno == EINTR));
}

void link::hang_up() {
  ::shutdown(socket(), SHUT_WR);
}

bool link::may_read() const {
  return !invited_peer() || pipe_.backlog() <= unread_reply_limit;
}

void link::wake_peer_if_needed() {
  if (pipe_.take_wake_request())
    ::send(socket(), "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

} // namespace towpath::shm
