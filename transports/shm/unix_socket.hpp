#pragma once

#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/result.hpp>
#include <towpath/core/wire.hpp>

#include <optional>

#include <sys/socket.h>

// Non-blocking Unix sockets. An address is a path, or "@name" for an abstract socket.
namespace towpath::shm {

/// Takes over the file of a listener that has died, and refuses that of a live one.
result<unique_fd> listen_at(const std::string& address, unsigned mode, int type = SOCK_SEQPACKET);

result<unique_fd> connect_to(const std::string& address, int type = SOCK_SEQPACKET);

struct packet {
  byte_buffer bytes;
  std::vector<unique_fd> descriptors;
};

status send_packet(int socket, std::span<const std::byte> bytes,
                   std::span<const int> descriptors = {});

/// Nothing if no packet has arrived yet. Fails with `peer_lost` once the peer has closed.
result<std::optional<packet>> receive_packet(int socket);

/// Zero where a pid namespace hides the peer.
pid_t peer_pid(int socket);

/// A descriptor that becomes readable when the peer's process ends, even if a forked child keeps
/// the socket open. Empty where the kernel or a pid namespace hides the peer.
unique_fd watch_peer_process(int socket);

} // namespace towpath::shm
