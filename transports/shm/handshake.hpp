#pragma once

#include <towpath/transports/arena.hpp>
#include <towpath/transports/shm/unix_socket.hpp>

// The dialer sends a hello with its ticket's secret. The inviter answers with a refusal, or with an
// acceptance that carries the descriptors of the rings and of its arena.
namespace towpath::shm {

status send_hello(int socket, const std::string& secret);

/// Returns the secret.
result<std::string> read_hello(const packet& received);

void send_refusal(int socket, const error& reason);

/// `exported` may be null.
status send_acceptance(int socket, const shared_file& rings, const arena* exported);

struct acceptance {
  shared_file rings;
  std::shared_ptr<arena> remote;
  unique_fd remote_file;
};

/// Fails with the inviter's reason if it refused. With `keep_file`, the arena's file stays open.
result<acceptance> read_answer(packet received, bool keep_file);

} // namespace towpath::shm
