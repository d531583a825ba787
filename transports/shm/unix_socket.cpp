#include <towpath/transports/shm/unix_socket.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <array>

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>

// The headers of glibc 2.28 are older than this call.
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

namespace towpath::shm {
namespace {

constexpr std::size_t max_packet_bytes = 1024;
constexpr std::size_t max_descriptors = 4;

struct socket_name {
  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t size = 0;

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }
};

struct descriptor_space {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int) * max_descriptors)> bytes{};
};

result<socket_name> name_of(const std::string& address) {
  socket_name name;
  if (address.empty() || address.size() >= sizeof name.address.sun_path)
    return fail(errc::invalid_argument, "the socket path {} has {} bytes; the limit is {}",
                quote(address), address.size(), sizeof name.address.sun_path - 1);
  address.copy(name.address.sun_path, address.size());
  if (address[0] == '@')
    name.address.sun_path[0] = '\0';
  name.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + address.size());
  return name;
}

result<unique_fd> new_socket(int type) {
  unique_fd socket{::socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
  if (!socket)
    return fail_errno(errc::io, "cannot create a socket");
  return socket;
}

status remove_if_abandoned(const std::string& path, const socket_name& name, int type) {
  struct stat facts {};
  if (::lstat(path.c_str(), &facts) != 0)
    return {};
  if (!S_ISSOCK(facts.st_mode))
    return fail(errc::invalid_argument, "{} exists and is not a socket", quote(path));
  TOWPATH_TRY(probe, new_socket(type));
  if (::connect(probe.get(), name.get(), name.size) == 0 || errno != ECONNREFUSED)
    return fail(errc::io, "another process listens on the socket {}", quote(path));
  ::unlink(path.c_str());
  return {};
}

} // namespace

result<unique_fd> listen_at(const std::string& address, unsigned mode, int type) {
  TOWPATH_TRY(name, name_of(address));
  const bool is_file = address[0] != '@';
  if (is_file)
    TOWPATH_CHECK(remove_if_abandoned(address, name, type));
  TOWPATH_TRY(socket, new_socket(type));
  if (::bind(socket.get(), name.get(), name.size) != 0 ||
      (is_file && ::chmod(address.c_str(), mode) != 0) || ::listen(socket.get(), SOMAXCONN) != 0)
    return fail_errno(errc::io, "cannot listen on the socket {}", quote(address));
  return std::move(socket);
}

result<unique_fd> connect_to(const std::string& address, int type) {
  TOWPATH_TRY(name, name_of(address));
  TOWPATH_TRY(socket, new_socket(type));
  if (::connect(socket.get(), name.get(), name.size) != 0)
    return fail_errno(errc::unreachable,
                      "shared memory needs the peer's socket {}, which cannot be reached from here",
                      quote(address));
  return std::move(socket);
}

status send_packet(int socket, std::span<const std::byte> bytes, std::span<const int> descriptors) {
  iovec data{const_cast<std::byte*>(bytes.data()), bytes.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  descriptor_space control;
  if (!descriptors.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    auto* header = reinterpret_cast<cmsghdr*>(control.bytes.data());
    header->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), descriptors.data(), descriptors.size_bytes());
  }
  if (::sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) < 0)
    return fail_errno(errc::peer_lost, "cannot send to the peer");
  return {};
}

result<std::optional<packet>> receive_packet(int socket) {
  packet received{byte_buffer(max_packet_bytes)};
  iovec data{received.bytes.data(), received.bytes.size()};
  descriptor_space control;
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  const auto size = ::recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size < 0 && (errno == EAGAIN || errno == EINTR))
    return std::optional<packet>{};
  for (auto* header = CMSG_FIRSTHDR(&message); size >= 0 && header != nullptr;
       header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_type != SCM_RIGHTS)
      continue;
    for (std::size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int descriptor = -1;
      std::memcpy(&descriptor, CMSG_DATA(header) + at, sizeof descriptor);
      received.descriptors.emplace_back(descriptor);
    }
  }
  if (size <= 0)
    return fail(errc::peer_lost, "the peer closed the connection");
  if ((message.msg_flags & MSG_CTRUNC) != 0)
    return fail(errc::io, "cannot take the peer's descriptors; raise the limit on open files");
  received.bytes.resize(size);
  return std::optional{std::move(received)};
}

pid_t peer_pid(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid : 0;
}

unique_fd watch_peer_process(int socket) {
  const auto peer = peer_pid(socket);
  if (peer <= 0 || peer == ::getpid())
    return {};
  return unique_fd{static_cast<int>(::syscall(SYS_pidfd_open, peer, 0))};
}

} // namespace towpath::shm
