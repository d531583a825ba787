#pragma once

#include <towpath/transports/net/tls.hpp>
#include <towpath/transports/net/waiter.hpp>

#include <optional>

#include <sys/uio.h>

namespace towpath::tcp {

/// The bytes of a value that travels as it is.
template <class Plain>
iovec bytes_in(const Plain& value) {
  return {const_cast<Plain*>(&value), sizeof value};
}

inline std::span<std::byte> bytes_of(const iovec& piece) {
  return {static_cast<std::byte*>(piece.iov_base), piece.iov_len};
}

/// A connected non-blocking socket, with or without TLS. Only `shut` is thread-safe.
class stream {
public:
  explicit stream(unique_fd socket);

  int descriptor() const { return socket_.get(); }

  task<status> secure(const tls_context& credentials, tls_stream::side which, const waiter& waits);

  /// Each moves what it can without blocking, and drops that from the front of `pieces`. Returns
  /// whether anything moved.
  result<bool> read_some(std::span<iovec>& pieces);
  result<bool> write_some(std::span<iovec>& pieces);

  /// As `write_some`, but the kernel takes the pages instead of a copy where it can. It reads them
  /// until the peer has the bytes. `send_lent` must come before any other write.
  result<bool> lend_some(std::span<iovec>& pieces);
  task<status> send_lent(const waiter& waits);

  /// These change `pieces` as they go.
  task<status> read_all(std::span<iovec> pieces, const waiter& waits) {
    return move_all(pieces, false, waits);
  }

  task<status> write_all(std::span<iovec> pieces, const waiter& waits) {
    return move_all(pieces, true, waits);
  }

  task<status> read_all(iovec piece, const waiter& waits);
  task<status> write_all(iovec piece, const waiter& waits);

  /// Fails all that waits on it, now and later.
  void shut() const;

private:
  task<status> move_all(std::span<iovec> pieces, bool writing, const waiter& waits);

  unique_fd socket_;
  std::optional<tls_stream> tls_;
  /// The pipe that lent pages wait in, and how many bytes do.
  unique_fd lent_out_;
  unique_fd lent_in_;
  std::size_t lent_ = 0;
  bool may_lend_ = true;
};

} // namespace towpath::tcp
