#include <towpath/core/os/poller.hpp>

#include <towpath/core/fail.hpp>

#include <algorithm>
#include <array>

#include <sys/epoll.h>
#include <sys/eventfd.h>

namespace towpath {
namespace {

constexpr std::uint64_t interrupt_key = UINT64_MAX;

std::uint32_t events_for(poller::interest wanted) {
  return (wanted != poller::interest::write ? EPOLLIN : 0U) |
         (wanted != poller::interest::read ? EPOLLOUT : 0U);
}

} // namespace

result<poller> poller::create() {
  poller made;
  made.epoll_ = unique_fd{::epoll_create1(EPOLL_CLOEXEC)};
  made.interrupt_ = unique_fd{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  if (!made.epoll_ || !made.interrupt_)
    return fail_errno(errc::io, "cannot create an event loop");
  // Each write is an edge, which wakes only one of several threads, and need not be read away.
  TOWPATH_CHECK(made.set_watch(made.interrupt_.get(), interrupt_key, EPOLLIN | EPOLLET));
  return made;
}

status poller::watch(int descriptor, std::uint64_t key, interest wanted) {
  return set_watch(descriptor, key, events_for(wanted));
}

status poller::watch_once(int descriptor, std::uint64_t key, interest wanted) {
  return set_watch(descriptor, key, events_for(wanted) | EPOLLONESHOT);
}

status poller::set_watch(int descriptor, std::uint64_t key, std::uint32_t events) {
  epoll_event event{events, {.u64 = key}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, descriptor, &event) != 0 &&
      (errno != ENOENT || ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0))
    return fail_errno(errc::io, "cannot watch a descriptor");
  return {};
}

void poller::forget(int descriptor) {
  if (descriptor >= 0)
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
}

void poller::interrupt() {
  ::eventfd_write(interrupt_.get(), 1);
}

std::vector<std::uint64_t> poller::wait(time_point deadline) {
  using std::chrono::milliseconds;
  const auto now = steady_clock::now();
  const auto left =
      std::chrono::ceil<milliseconds>(std::clamp(deadline, now, now + std::chrono::hours{1}) - now);
  std::array<epoll_event, 64> events;
  const int count =
      ::epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(left.count()));
  std::vector<std::uint64_t> keys;
  for (int index = 0; index < count; ++index)
    if (const std::uint64_t key = events[index].data.u64; key != interrupt_key)
      keys.push_back(key);
  return keys;
}

} // namespace towpath
