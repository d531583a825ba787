#include <towpath/transports/tcp/stream.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

#include <array>
#include <climits>

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

namespace towpath::tcp {
namespace {

constexpr auto stop_check_interval = std::chrono::milliseconds{10};

constexpr int pipe_bytes = 512 << 10;

result<bool> drop_moved(std::span<iovec>& pieces, const result<std::size_t>& moved) {
  TOWPATH_CHECK(moved);
  auto left = *moved;
  for (; !pieces.empty() && left >= pieces.front().iov_len; pieces = pieces.subspan(1))
    left -= pieces.front().iov_len;
  if (left != 0)
    pieces.front() = {static_cast<std::byte*>(pieces.front().iov_base) + left,
                      pieces.front().iov_len - left};
  return *moved != 0;
}

result<std::size_t> count_of(ssize_t returned) {
  if (returned > 0)
    return static_cast<std::size_t>(returned);
  if (returned < 0 && (errno == EAGAIN || errno == EINTR))
    return std::size_t{0};
  if (returned < 0 && errno == EFAULT)
    return fail(errc::invalid_argument, "a tensor's memory is not mapped");
  return fail(errc::peer_lost, "the peer has closed the connection or died");
}

msghdr message_of(std::span<iovec> pieces) {
  return {.msg_iov = pieces.data(), .msg_iovlen = std::min<std::size_t>(pieces.size(), IOV_MAX)};
}

std::span<std::byte> bytes_of(const iovec& piece) {
  return {static_cast<std::byte*>(piece.iov_base), piece.iov_len};
}

} // namespace

stream::stream(unique_fd socket) : socket_(std::move(socket)) {
  // A machine that vanishes is noticed in about ten seconds, even on an idle connection.
  const auto set = [this](int level, int option, int value) {
    ::setsockopt(descriptor(), level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 5);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(IPPROTO_TCP, TCP_KEEPCNT, 5);
}

status stream::secure(const tls_context& credentials, tls_stream::side which,
                      const stop_check& stopped) {
  TOWPATH_TRY(session, tls_stream::create(credentials, descriptor(), which));
  for (;;) {
    TOWPATH_TRY(step, session.handshake());
    if (step == tls_stream::progress::done)
      break;
    TOWPATH_CHECK(wait(step == tls_stream::progress::needs_write, stopped));
  }
  tls_ = std::move(session);
  return {};
}

result<bool> stream::read_some(std::span<iovec>& pieces) {
  auto message = message_of(pieces);
  return drop_moved(pieces, tls_ ? tls_->read(bytes_of(pieces.front()))
                                 : count_of(::recvmsg(descriptor(), &message, 0)));
}

result<bool> stream::write_some(std::span<iovec>& pieces) {
  const auto message = message_of(pieces);
  return drop_moved(pieces, tls_ ? tls_->write(bytes_of(pieces.front()))
                                 : count_of(::sendmsg(descriptor(), &message, MSG_NOSIGNAL)));
}

result<bool> stream::lend_some(std::span<iovec>& pieces) {
  if (may_lend_ && !lent_in_) {
    std::array<int, 2> ends{-1, -1};
    may_lend_ = !tls_ && ::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) == 0;
    lent_out_ = unique_fd{ends[0]};
    lent_in_ = unique_fd{ends[1]};
    may_lend_ = may_lend_ && ::fcntl(lent_in_.get(), F_SETPIPE_SZ, pipe_bytes) > 0;
  }
  const auto taken = may_lend_ ? ::vmsplice(lent_in_.get(), pieces.data(),
                                            message_of(pieces).msg_iovlen, SPLICE_F_NONBLOCK)
                               : -1;
  if (taken <= 0)
    return write_some(pieces);
  lent_ = static_cast<std::size_t>(taken);
  return drop_moved(pieces, lent_);
}

status stream::send_lent() {
  while (lent_ != 0) {
    TOWPATH_TRY(sent, count_of(::splice(lent_out_.get(), nullptr, descriptor(), nullptr, lent_,
                                        SPLICE_F_NONBLOCK | SPLICE_F_MORE)));
    lent_ -= sent;
    if (lent_ != 0)
      TOWPATH_CHECK(wait(true));
  }
  return {};
}

status stream::wait(bool for_writing, const stop_check& stopped) const {
  do {
    if (stopped && stopped())
      return fail(errc::cancelled, "the transfer was stopped");
  } while (!wait_ready(descriptor(), for_writing,
                       stopped ? steady_clock::now() + stop_check_interval : never));
  return {};
}

status stream::read_all(std::vector<iovec> pieces, const stop_check& stopped) {
  std::erase_if(pieces, [](const iovec& piece) { return piece.iov_len == 0; });
  for (std::span rest{pieces}; !rest.empty();) {
    TOWPATH_TRY(moved, read_some(rest));
    if (!moved)
      TOWPATH_CHECK(wait(false, stopped));
  }
  return {};
}

status stream::write_all(std::vector<iovec> pieces, const stop_check& stopped) {
  std::erase_if(pieces, [](const iovec& piece) { return piece.iov_len == 0; });
  for (std::span rest{pieces}; !rest.empty();) {
    TOWPATH_TRY(moved, write_some(rest));
    if (!moved)
      TOWPATH_CHECK(wait(true, stopped));
  }
  return {};
}

void stream::shut() const {
  ::shutdown(descriptor(), SHUT_RDWR);
}

} // namespace towpath::tcp
