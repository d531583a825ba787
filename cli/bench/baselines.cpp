#include <towpath/cli/bench/baselines.hpp>

#include <towpath/cli/bench/measure.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

#include <cstring>

#include <fcntl.h>
#include <sys/socket.h>

namespace towpath::cli {
namespace {

constexpr std::size_t round_trips = 2000;

struct socket_pair {
  unique_fd near;
  unique_fd far;
};

result<socket_pair> connect_over_loopback() {
  TOWPATH_TRY(listener, tcp_listen({"127.0.0.1", 0}));
  const auto deadline = steady_clock::now() + default_timeout;
  TOWPATH_TRY(near, tcp_connect(local_address(listener.get()), deadline));
  wait_ready(listener.get(), false, deadline);
  unique_fd far{::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)};
  if (!far || ::fcntl(near.get(), F_SETFL, 0) != 0)
    return fail_errno(errc::io, "cannot connect over loopback");
  return socket_pair{std::move(near), std::move(far)};
}

bool send_all(const unique_fd& socket, std::span<const std::byte> bytes) {
  return ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
}

bool receive_all(const unique_fd& socket, std::span<std::byte> bytes) {
  return ::recv(socket.get(), bytes.data(), bytes.size(), MSG_WAITALL) == std::ssize(bytes);
}

} // namespace

result<double> time_memcpy(std::byte* to, std::span<const std::byte> from) {
  auto& pool = thread_pool::shared();
  const auto threads = pool.threads();
  return time_each(1, [&] {
    pool.for_each(threads, threads, [&](std::size_t share) {
      const auto begin = from.size() * share / threads;
      std::memcpy(to + begin, from.data() + begin, from.size() * (share + 1) / threads - begin);
    });
    return status{};
  });
}

result<double> time_tcp_stream(std::byte* to, std::span<const std::byte> from) {
  TOWPATH_TRY(sockets, connect_over_loopback());
  return time_each(1, [&]() -> status {
    const std::jthread sender{[&] {
      if (!send_all(sockets.far, from))
        sockets.far = {};
    }};
    if (!receive_all(sockets.near, {to, from.size()}))
      return fail_errno(errc::io, "the loopback connection failed");
    return {};
  });
}

result<double> time_tcp_round_trip(std::size_t bytes) {
  TOWPATH_TRY(sockets, connect_over_loopback());
  const std::jthread echo{[&sockets, bytes] {
    std::vector<std::byte> message(bytes);
    while (receive_all(sockets.far, message) && send_all(sockets.far, message)) {
    }
  }};
  std::vector<std::byte> message(bytes);
  auto seconds = time_each(round_trips, [&]() -> status {
    if (!send_all(sockets.near, message) || !receive_all(sockets.near, message))
      return fail_errno(errc::io, "the loopback connection failed");
    return {};
  });
  sockets.near = {};
  return seconds;
}

} // namespace towpath::cli
