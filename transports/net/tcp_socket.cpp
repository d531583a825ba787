#include <towpath/transports/net/tcp_socket.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/net/waiter.hpp>

#include <array>
#include <future>
#include <memory>

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

namespace towpath {
namespace {

using address_list = std::shared_ptr<addrinfo>;

// How often a coroutine on an event loop looks whether the resolver has answered.
constexpr duration look_up_interval = std::chrono::milliseconds{1};

// How long one of a name's addresses is tried alone, before the next is tried beside it (RFC 8305).
constexpr duration head_start = std::chrono::milliseconds{250};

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

/// The resolver's order, but with the two families in turn, since one of them often fails whole.
std::vector<const addrinfo*> order_to_try(const address_list& found) {
  std::array<std::vector<const addrinfo*>, 2> families;
  for (const auto* each = found.get(); each != nullptr; each = each->ai_next)
    families.at(each->ai_family == found->ai_family ? 0 : 1).push_back(each);
  std::vector<const addrinfo*> order;
  for (std::size_t at = 0; at < std::max(families[0].size(), families[1].size()); ++at)
    for (const auto& family : families)
      if (at < family.size())
        order.push_back(family[at]);
  return order;
}

/// The connects that are under way to the addresses of one name.
struct connect_race {
  std::vector<unique_fd> pending;
  /// The `errno` of the last that failed.
  int failure = 0;

  void start(const addrinfo& address) {
    auto socket = new_socket(address);
    if (socket &&
        (::connect(socket.get(), address.ai_addr, address.ai_addrlen) == 0 || errno == EINPROGRESS))
      pending.push_back(std::move(socket));
    else
      failure = errno;
  }

  /// Drops those that have failed, and returns one that has connected, if any.
  unique_fd take_winner() {
    for (auto each = pending.begin(); each != pending.end();) {
      if (pollfd watched{each->get(), POLLOUT, 0}; ::poll(&watched, 1, 0) <= 0) {
        ++each;
        continue;
      }
      socklen_t size = sizeof failure;
      ::getsockopt(each->get(), SOL_SOCKET, SO_ERROR, &failure, &size);
      if (failure == 0)
        return std::move(*each);
      each = pending.erase(each);
    }
    return {};
  }
};

host_port numeric_address(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (address->sa_family == AF_UNIX ||
      ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
    return {"unknown"};
  return {host.data(), static_cast<std::uint16_t>(std::stoi(port.data()))};
}

host_port address_by(int (*ask)(int, sockaddr*, socklen_t*), int socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  return ask(socket, address, &size) == 0 ? numeric_address(address, size) : host_port{"unknown"};
}

/// Debian and Ubuntu map a machine's own name to 127.0.1.1.
void warn_if_only_local(const host_port& wanted, const host_port& bound) {
  if (bound.is_loopback() && !wanted.is_loopback() && !wanted.is_numeric())
    note_warning("loopback_name", wanted.host,
                 fmt::format("the name {} stands for {} here, which no other machine can reach; "
                             "listen on 0.0.0.0 or on "
                             "an interface's address, or correct /etc/hosts",
                             wanted.host, bound.host));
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
        ::listen(socket.get(), SOMAXCONN) == 0) {
      warn_if_only_local(address, local_address(socket.get()));
      return socket;
    }
    // A second node must not settle for the same name's other address.
    if (errno == EADDRINUSE)
      break;
  }
  return fail_errno(errc::io, "cannot listen on {}", address.to_string());
}

task<result<unique_fd>> tcp_connect(const host_port& address, const waiter& waits) {
  TOWPATH_CO_TRY(candidates, co_await resolve(address, waits));
  const auto order = order_to_try(candidates);
  connect_race race;
  time_point next_at{};
  for (auto next = order.begin(); next != order.end() || !race.pending.empty();) {
    if (next != order.end() && (race.pending.empty() || steady_clock::now() >= next_at)) {
      race.start(**next++);
      next_at = steady_clock::now() + head_start;
      continue;
    }
    // A waiter watches one socket, so a race is looked at in slices.
    auto slice = waits;
    if (next != order.end() || race.pending.size() > 1)
      slice.deadline = std::min(waits.deadline, steady_clock::now() + waiter::stop_check_interval);
    const auto waited = co_await slice.until_ready(race.pending.back().get(), true);
    if (auto socket = race.take_winner())
      co_return std::move(socket);
    if (!waited && (waited.error().code != errc::timeout || !waits.check())) {
      race.failure = ETIMEDOUT;
      break;
    }
  }
  co_return fail(race.failure == ETIMEDOUT ? errc::timeout : errc::unreachable,
                 "cannot connect to {}: {}", address.to_string(), describe_errno(race.failure));
}

result<std::vector<host_port>> addresses_of(const host_port& name, const waiter& waits) {
  TOWPATH_TRY(found, resolve(name, waits).run());
  std::vector<host_port> addresses;
  for (const auto* each = found.get(); each != nullptr; each = each->ai_next)
    addresses.push_back(numeric_address(each->ai_addr, each->ai_addrlen));
  return addresses;
}

result<unique_fd> tcp_connect(const host_port& address, time_point deadline) {
  return tcp_connect(address, waiter{.deadline = deadline}).run();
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
