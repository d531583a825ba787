#include <towpath/transports/tcp/frame_link.hpp>

#include <towpath/core/fail.hpp>

#include <array>

namespace towpath::tcp {

using interest = poller::interest;

status frame_link::start_watching() {
  const std::lock_guard lock{mutex_};
  watched_ = interest::read;
  return events_.watch(connection_->descriptor(), key_);
}

void frame_link::stop_watching() {
  const std::lock_guard lock{mutex_};
  watched_.reset();
  events_.forget(connection_->descriptor());
}

status frame_link::send(const frame& content) {
  const std::lock_guard lock{mutex_};
  TOWPATH_CHECK(outbox_.push(content));
  return flush();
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
  const auto wanted = outbox_.backlog() == 0                               ? interest::read
                      : inviter_ && outbox_.backlog() > unread_reply_limit ? interest::write
                                                                           : interest::both;
  if (!watched_ || std::exchange(*watched_, wanted) == wanted)
    return {};
  return events_.watch(connection_->descriptor(), key_, wanted);
}

status frame_link::serve(std::span<std::byte> buffer, const std::function<void(frame)>& deliver) {
  std::unique_lock lock{mutex_};
  auto flushed = flush();
  if (flushed && watched_ == interest::write)
    return {};
  std::array pieces{iovec{buffer.data(), buffer.size()}};
  std::span<iovec> rest{pieces};
  TOWPATH_TRY(moved, connection_->read_some(rest));
  lock.unlock();
  // What the peer sent before it left still counts, so a failed write waits for the reads to end.
  if (!moved)
    return flushed;
  inbox_.feed(buffer.first(buffer.size() - (rest.empty() ? 0 : rest.front().iov_len)));
  for (;;) {
    TOWPATH_TRY(next, inbox_.pop());
    if (!next)
      return {};
    deliver(std::move(*next));
  }
}

} // namespace towpath::tcp
