#pragma once

#include <towpath/transports/net/tls.hpp>

#include <functional>
#include <optional>
#include <vector>

#include <sys/uio.h>

namespace towpath::tcp {

using stop_check = std::function<bool()>;

/// A connected non-blocking socket, with or without TLS. Only `shut` is thread-safe.
class stream {
public:
  explicit stream(unique_fd socket);

  int descriptor() const { return socket_.get(); }

  status secure(const tls_context& credentials, tls_stream::side which, const stop_check& stopped);

  /// Each moves what it can without blocking, and drops that from the front of `pieces`. Returns
  /// whether anything moved.
  result<bool> read_some(std::span<iovec>& pieces);
  result<bool> write_some(std::span<iovec>& pieces);

  /// As `write_some`, but the kernel takes the pages instead of a copy where it can. It reads them
  /// until the peer has the bytes. `send_lent` must come before any other write.
  result<bool> lend_some(std::span<iovec>& pieces);
  status send_lent();

  /// Without `stopped`, these wait until the socket is ready or shut.
  status wait(bool for_writing, const stop_check& stopped = {}) const;
  status read_all(std::vector<iovec> pieces, const stop_check& stopped = {});
  status write_all(std::vector<iovec> pieces, const stop_check& stopped = {});

  template <class Plain>
  status read_value(Plain& value, const stop_check& stopped = {}) {
    return read_all({{&value, sizeof value}}, stopped);
  }

  template <class Plain>
  status write_value(Plain value, const stop_check& stopped = {}) {
    return write_all({{&value, sizeof value}}, stopped);
  }

  /// Fails all that waits on it, now and later.
  void shut() const;

private:
  unique_fd socket_;
  std::optional<tls_stream> tls_;
  /// The pipe that lent pages wait in, and how many bytes do.
  unique_fd lent_out_;
  unique_fd lent_in_;
  std::size_t lent_ = 0;
  bool may_lend_ = true;
};

} // namespace towpath::tcp
