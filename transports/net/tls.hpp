#pragma once

#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/time.hpp>
#include <towpath/transports/net/credentials.hpp>
#include <towpath/transports/net/tls_context.hpp>

#include <memory>
#include <span>

struct ssl_st;

namespace towpath {

template <class T>
class task;
struct waiter;

/// Mutual TLS 1.3 on a non-blocking socket, which it does not own.
class tls_stream {
public:
  enum class side { client, server };

  /// Runs the whole handshake. Fails with `unauthenticated` if either side rejects the other's
  /// certificate.
  static task<result<tls_stream>> establish(const tls_context& context, int socket, side which,
                                            const waiter& waits);

  /// Each returns how many bytes it moved, which is zero if the socket would block.
  result<std::size_t> read(std::span<std::byte> into);
  result<std::size_t> write(std::span<const std::byte> from);

  /// Whether `read` has bytes although the socket has none.
  bool has_buffered() const;

private:
  enum class progress { done, needs_read, needs_write };

  result<progress> outcome_of(int returned);

  std::shared_ptr<ssl_st> session_;
};

/// A connection whose peer has shown the cluster's credentials.
struct secure_connection {
  unique_fd socket;
  tls_stream stream;
};

} // namespace towpath
