#include <towpath/core/os/poller.hpp>

#include <towpath/core/fail.hpp>

#include <algorithm>
#include <array>

#include <sys/epoll.h>
#include <sys/eventfd.h>

namespace towpath {
namespace {

constexpr std::uint64_t interrupt_key = UINT64_MAX;

} // namespace

result<poller> poller::create() {
  poller made;
  made.epoll_ = unique_fd{::epoll_create1(EPOLL_CLOEXEC)};
  made.interrupt_ = unique_fd{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  if (!made.epoll_ || !made.interrupt_)
    return fail_errno(errc::io, "cannot create an event loop");
  TOWPATH_CHECK(made.watch(made.interrupt_.get(), interrupt_key));
  return made;
}

status poller::watch(int descriptor, std::uint64_t key, bool for_writing) {
  epoll_event event{for_writing ? EPOLLOUT : EPOLLIN, {.u64 = key}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0 &&
      (errno != EEXIST || ::epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, descriptor, &event) != 0))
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
  for (int index = 0; index < count; ++index) {
    eventfd_t ignored = 0;
    const std::uint64_t key = events[index].data.u64;
    if (key == interrupt_key)
      ::eventfd_read(interrupt_.get(), &ignored);
    else
      keys.push_back(key);
  }
  return keys;
}

} // namespace towpath
