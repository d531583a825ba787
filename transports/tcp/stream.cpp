#include <towpath/transports/tcp/stream.hpp>

#include <towpath/core/fail.hpp>

#include <algorithm>
#include <array>
#include <climits>

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

namespace towpath::tcp {
namespace {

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

task<status> stream::secure(const tls_context& credentials, tls_stream::side which,
                            const waiter& waits) {
  TOWPATH_CO_TRY(session, co_await tls_stream::establish(credentials, descriptor(), which, waits));
  tls_ = std::move(session);
  co_return status{};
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

task<status> stream::send_lent(const waiter& waits) {
  while (lent_ != 0) {
    TOWPATH_CO_TRY(sent, count_of(::splice(lent_out_.get(), nullptr, descriptor(), nullptr, lent_,
                                           SPLICE_F_NONBLOCK | SPLICE_F_MORE)));
    lent_ -= sent;
    if (lent_ != 0)
      TOWPATH_CO_CHECK(co_await waits.until_ready(descriptor(), true));
  }
  co_return status{};
}

task<status> stream::read_all(iovec piece, const waiter& waits) {
  const std::span pieces{&piece, 1};
  co_return co_await move_all(pieces, false, waits);
}

task<status> stream::write_all(iovec piece, const waiter& waits) {
  const std::span pieces{&piece, 1};
  co_return co_await move_all(pieces, true, waits);
}

task<status> stream::move_all(std::span<iovec> pieces, bool writing, const waiter& waits) {
  const auto end = std::remove_if(pieces.begin(), pieces.end(),
                                  [](const iovec& each) { return each.iov_len == 0; });
  for (auto rest = pieces.first(end - pieces.begin()); !rest.empty();) {
    if (waits.should_yield())
      TOWPATH_CO_CHECK(co_await waits.yield());
    TOWPATH_CO_TRY(moved, writing ? write_some(rest) : read_some(rest));
    if (!moved)
      TOWPATH_CO_CHECK(co_await waits.until_ready(descriptor(), writing));
  }
  co_return status{};
}

void stream::shut() const {
  ::shutdown(descriptor(), SHUT_RDWR);
}

} // namespace towpath::tcp
