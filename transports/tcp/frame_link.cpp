#include <towpath/transports/tcp/frame_link.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#include <array>

#include <poll.h>
#include <sys/eventfd.h>

namespace towpath::tcp {

// The buffer is larger than a TLS record, so a short read means that TLS holds nothing back.
frame_link::frame_link(std::shared_ptr<stream> connection, bool inviter)
    : connection_(std::move(connection)), inviter_(inviter),
      wake_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)), buffer_(64 * kib) {}

status frame_link::send(const frame& content) {
  const std::lock_guard lock{mutex_};
  TOWPATH_CHECK(outbox_.push(content));
  TOWPATH_CHECK(flush());
  if (outbox_.backlog() != 0)
    ::eventfd_write(wake_.get(), 1);
  return {};
}

error frame_link::run(const std::function<void(frame)>& deliver) {
  if (!wake_)
    return fail(errc::io, "out of file descriptors");
  for (;;)
    if (const auto turned = turn(deliver); !turned)
      return turned.error();
}

status frame_link::flush() {
  for (auto next = outbox_.next(); !next.empty(); next = outbox_.next()) {
    std::array pieces{iovec{const_cast<std::byte*>(next.data()), next.size()}};
    std::span<iovec> rest{pieces};
    TOWPATH_TRY(moved, connection_->write_some(rest));
    if (!moved)
      break;
    outbox_.advance(next.size() - (rest.empty() ? 0 : rest.front().iov_len));
  }
  return {};
}

status frame_link::turn(const std::function<void(frame)>& deliver) {
  std::unique_lock lock{mutex_};
  const bool reading = !inviter_ || outbox_.backlog() <= unread_reply_limit;
  const auto wanted =
      static_cast<short>((reading ? POLLIN : 0) | (outbox_.backlog() != 0 ? POLLOUT : 0));
  lock.unlock();
  std::array watched{pollfd{connection_->descriptor(), wanted, 0}, pollfd{wake_.get(), POLLIN, 0}};
  ::poll(watched.data(), watched.size(), -1);
  if (eventfd_t ignored = 0; watched[1].revents != 0)
    ::eventfd_read(wake_.get(), &ignored);

  lock.lock();
  auto flushed = flush();
  if (flushed && (watched[0].revents & ~POLLOUT) == 0)
    return {};
  std::array pieces{iovec{buffer_.data(), buffer_.size()}};
  std::span<iovec> rest{pieces};
  TOWPATH_TRY(moved, connection_->read_some(rest));
  lock.unlock();
  // What the peer sent before it left still counts, so a failed write waits for the reads to end.
  if (!moved)
    return flushed;
  inbox_.feed(std::span{buffer_}.first(buffer_.size() - (rest.empty() ? 0 : rest.front().iov_len)));
  for (;;) {
    TOWPATH_TRY(next, inbox_.pop());
    if (!next)
      return {};
    deliver(std::move(*next));
  }
}

} // namespace towpath::tcp
