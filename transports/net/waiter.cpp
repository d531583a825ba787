#include <towpath/transports/net/waiter.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

namespace towpath {
namespace {

using wake_reason = event_loop::wake_reason;

error failure_of(const event_loop& loop) {
  return loop.has_stopped()
             ? fail(errc::peer_lost, "the transport has stopped")
             : fail(errc::io, "cannot watch another socket; raise fs.epoll.max_user_watches");
}

} // namespace

status waiter::check() const {
  if (stopped && stopped())
    return transfer_stopped();
  if (deadline != never && steady_clock::now() >= deadline)
    return fail(errc::timeout, "the peer did not answer in time");
  return {};
}

task<status> waiter::until_ready(int socket, bool for_writing) const {
  const auto wanted = for_writing ? poller::interest::write : poller::interest::read;
  for (;;) {
    TOWPATH_CO_CHECK(check());
    const auto until =
        stopped ? std::min(deadline, steady_clock::now() + stop_check_interval) : deadline;
    auto reason = wake_reason::deadline;
    if (loop != nullptr)
      reason = co_await loop->ready(socket, wanted, until);
    else if (wait_ready(socket, for_writing, until))
      reason = wake_reason::ready;
    if (reason == wake_reason::failure)
      co_return failure_of(*loop);
    if (reason == wake_reason::ready)
      co_return status{};
  }
}

task<status> waiter::sleep(duration time) const {
  const auto until = steady_clock::now() + time;
  const auto reason = co_await loop->sleep_until(until);
  if (reason == wake_reason::failure)
    co_return failure_of(*loop);
  co_return check();
}

} // namespace towpath
