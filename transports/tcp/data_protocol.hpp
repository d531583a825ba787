#pragma once

#include <towpath/core/checksum.hpp>
#include <towpath/core/copy/byte_stream.hpp>
#include <towpath/core/units.hpp>
#include <towpath/transports/tcp/stream.hpp>

// A connection that carries bytes. The dialer asks for a read or a write, and the inviter serves it
// straight from or to the memory in question. A checksum follows the bytes. After any failure the
// connection is out of step, and must be dropped.
namespace towpath::tcp {

/// Small enough to be in the core's cache still when it is hashed, or sent after hashing.
inline constexpr std::uint64_t piece_bytes = 256 * kib;

enum class verb : std::uint64_t {
  pull = 1,
  read_guards = 2,
  /// The inviter acknowledges it with one byte.
  write = 3,
  /// No checksum follows these bytes, since the reader has those that they were stored with.
  read_records = 4,
};

/// A pull has a region and a range. The others are followed by `region` remote ranges.
struct request_header {
  verb wanted{};
  std::uint64_t region = 0;
  byte_range range;
};

template <class Plain>
iovec bytes_of_all(std::span<Plain> values) {
  return {const_cast<std::remove_const_t<Plain>*>(values.data()), values.size_bytes()};
}

/// Sends one or two pieces, each followed by its checksum, in one system call where they fit.
task<status> send_checked(stream& connection, iovec first, const waiter& waits,
                          std::optional<iovec> second = {});

/// Fills `pieces`, and compares the one checksum that follows them.
task<status> receive_checked(stream& connection, std::span<const iovec> pieces,
                             const waiter& waits);
task<status> receive_checked(stream& connection, iovec piece, const waiter& waits);

status compare_checksums(std::uint64_t sent, const running_checksum& received);

} // namespace towpath::tcp
