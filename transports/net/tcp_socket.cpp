#include <towpath/transports/net/tcp_socket.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/transports/net/waiter.hpp>

#include <array>
#include <cstring>
#include <future>
#include <memory>

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

namespace towpath {
namespace {

using address_list = std::shared_ptr<addrinfo>;

// How often a coroutine on an event loop looks whether the resolver has answered.
constexpr duration look_up_interval = std::chrono::milliseconds{1};

result<address_list> look_up(const host_port& address, int flags) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV | flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int failure =
      ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (failure != 0)
    return fail(errc::unreachable, "cannot resolve {}: {}", address.host, ::gai_strerror(failure));
  return address_list{found, ::freeaddrinfo};
}

/// The resolver takes no deadline, so it gets a thread that can be left behind.
std::future<result<address_list>> start_look_up(const host_port& address) {
  std::packaged_task<result<address_list>()> job{[address] { return look_up(address, 0); }};
  auto answer = job.get_future();
  start_thread("towpath-dns", std::move(job)).detach();
  return answer;
}

task<result<address_list>> resolve(const host_port& address, const waiter& waits) {
  auto numeric = look_up(address, AI_NUMERICHOST);
  if (numeric)
    co_return numeric;
  auto answer = start_look_up(address);
  const auto blocking = waits.loop != nullptr ? duration{} : waiter::stop_check_interval;
  while (answer.wait_for(blocking) != std::future_status::ready) {
    auto waited = waits.check();
    if (waits.loop != nullptr)
      waited = co_await waits.sleep(look_up_interval);
    if (!waited)
      co_return fail(errc::timeout, "cannot resolve {} in time", address.host);
  }
  co_return answer.get();
}

unique_fd new_socket(const addrinfo& address) {
  unique_fd socket{::socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
  const int on = 1;
  if (socket)
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return socket;
}

/// Returns zero or an `errno`.
task<int> connect_to(int socket, const addrinfo& address, const waiter& waits) {
  if (::connect(socket, address.ai_addr, address.ai_addrlen) != 0 && errno != EINPROGRESS)
    co_return errno;
  const auto waited = co_await waits.until_ready(socket, true);
  int failure = ETIMEDOUT;
  socklen_t size = sizeof failure;
  if (waited)
    ::getsockopt(socket, SOL_SOCKET, SO_ERROR, &failure, &size);
  co_return failure;
}

host_port address_by(int (*ask)(int, sockaddr*, socklen_t*), int socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (ask(socket, address, &size) != 0 || storage.ss_family == AF_UNIX ||
      ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
    return {"unknown"};
  return {host.data(), static_cast<std::uint16_t>(std::stoi(port.data()))};
}

} // namespace

result<unique_fd> tcp_listen(const host_port& address) {
  TOWPATH_TRY(candidates,
              resolve(address, {.deadline = steady_clock::now() + default_timeout}).run());
  for (const auto* each = candidates.get(); each != nullptr; each = each->ai_next) {
    auto socket = new_socket(*each);
    const int on = 1;
    if (socket && ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        ::bind(socket.get(), each->ai_addr, each->ai_addrlen) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0)
      return socket;
    // A second node must not settle for the same name's other address.
    if (errno == EADDRINUSE)
      break;
  }
  return fail_errno(errc::io, "cannot listen on {}", address.to_string());
}

task<result<unique_fd>> tcp_connect(const host_port& address, const waiter& waits) {
  TOWPATH_CO_TRY(candidates, co_await resolve(address, waits));
  int failure = 0;
  for (const auto* each = candidates.get(); each != nullptr; each = each->ai_next) {
    auto socket = new_socket(*each);
    failure = errno;
    if (socket)
      failure = co_await connect_to(socket.get(), *each, waits);
    if (failure == 0)
      co_return std::move(socket);
  }
  co_return fail(failure == ETIMEDOUT ? errc::timeout : errc::unreachable,
                 "cannot connect to {}: {}", address.to_string(), describe_errno(failure));
}

result<unique_fd> tcp_connect(const host_port& address, time_point deadline) {
  return tcp_connect(address, waiter{.deadline = deadline}).run();
}

std::string outward_host() {
  ifaddrs* listed = nullptr;
  if (::getifaddrs(&listed) != 0)
    return "127.0.0.1";
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> interfaces{listed, ::freeifaddrs};
  std::array<char, NI_MAXHOST> host{};
  for (const int family : {AF_INET, AF_INET6})
    for (const auto* each = listed; each != nullptr; each = each->ifa_next)
      if (each->ifa_addr != nullptr && each->ifa_addr->sa_family == family &&
          (each->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP &&
          ::getnameinfo(each->ifa_addr,
                        family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6), host.data(),
                        host.size(), nullptr, 0, NI_NUMERICHOST) == 0 &&
          std::strchr(host.data(), '%') == nullptr)
        return host.data();
  return "127.0.0.1";
}

host_port local_address(int socket) {
  return address_by(::getsockname, socket);
}

host_port peer_address(int socket) {
  return address_by(::getpeername, socket);
}

bool wait_ready(int socket, bool for_writing, time_point deadline) {
  using std::chrono::milliseconds;
  pollfd watched{socket, static_cast<short>(for_writing ? POLLOUT : POLLIN), 0};
  for (auto now = steady_clock::now(); now < deadline; now = steady_clock::now()) {
    const auto left =
        std::min(std::chrono::ceil<milliseconds>(deadline - now), milliseconds{60000});
    if (::poll(&watched, 1, static_cast<int>(left.count())) > 0)
      return true;
  }
  return false;
}

} // namespace towpath
