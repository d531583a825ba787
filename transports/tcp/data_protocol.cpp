#include <towpath/transports/tcp/data_protocol.hpp>

#include <towpath/core/fail.hpp>

#include <array>

namespace towpath::tcp {

task<status> send_checked(stream& connection, iovec first, const waiter& waits,
                          std::optional<iovec> second) {
  const std::array sums{checksum_of(bytes_of(first)), second ? checksum_of(bytes_of(*second)) : 0};
  std::array all{first, bytes_in(sums[0]), second.value_or(iovec{}), bytes_in(sums[1])};
  const std::span pieces{all.data(), second ? all.size() : 2};
  co_return co_await connection.write_all(pieces, waits);
}

task<status> receive_checked(stream& connection, std::span<const iovec> pieces,
                             const waiter& waits) {
  std::uint64_t sent = 0;
  std::vector<iovec> all(pieces.size() + 1, bytes_in(sent));
  std::ranges::copy(pieces, all.begin());
  TOWPATH_CO_CHECK(co_await connection.read_all(all, waits));
  running_checksum sum;
  sum.add(pieces);
  co_return compare_checksums(sent, sum);
}

task<status> receive_checked(stream& connection, iovec piece, const waiter& waits) {
  const std::span pieces{&piece, 1};
  co_return co_await receive_checked(connection, pieces, waits);
}

status compare_checksums(std::uint64_t sent, const running_checksum& received) {
  if (sent != received.value())
    return fail(errc::io, "the bytes failed their checksum on the way");
  return {};
}

} // namespace towpath::tcp
