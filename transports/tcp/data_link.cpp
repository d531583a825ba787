#include <towpath/transports/tcp/data_link.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/wire.hpp>

namespace towpath::tcp {
namespace {

// Small enough to be in the core's cache still when it is hashed, or sent after hashing.
constexpr std::uint64_t piece_bytes = 256 * kib;

// Below this, pinning a run's pages costs more than copying them.
constexpr std::uint64_t min_lent_run = 16 * kib;

constexpr std::uint64_t max_ranges = std::uint64_t{1} << 20U;

enum class verb : std::uint64_t { pull = 1, read_guards = 2, write = 3, read_records = 4 };

/// A pull has a region and a range. The others are followed by `region` remote ranges.
struct request_header {
  verb wanted{};
  std::uint64_t region = 0;
  byte_range range;
};

status expect_checksum(stream& connection, const running_checksum& received,
                       const stop_check& stopped) {
  std::uint64_t sent = 0;
  TOWPATH_CHECK(connection.read_value(sent, stopped));
  if (sent != received.value())
    return fail(errc::io, "the bytes failed their checksum on the way");
  return {};
}

status send_checked(stream& connection, const std::vector<iovec>& pieces,
                    const stop_check& stopped) {
  running_checksum sum;
  sum.add(pieces);
  TOWPATH_CHECK(connection.write_all(pieces, stopped));
  return connection.write_value(sum.value(), stopped);
}

status receive_checked(stream& connection, const std::vector<iovec>& pieces,
                       const stop_check& stopped) {
  TOWPATH_CHECK(connection.read_all(pieces, stopped));
  running_checksum sum;
  sum.add(pieces);
  return expect_checksum(connection, sum, stopped);
}

/// The owner may advance a guard while it is sent, which must not fail the checksum.
status send_guards(stream& connection, const arena& exported,
                   std::span<const remote_range> ranges) {
  std::vector<std::uint64_t> generations;
  for (const auto& range : ranges)
    generations.push_back(
        exported.generation(static_cast<std::uint32_t>(range.offset / sizeof(std::uint64_t))));
  return send_checked(connection, {{generations.data(), std::span{generations}.size_bytes()}}, {});
}

status send_ranges(stream& connection, verb wanted, std::span<const remote_range> ranges,
                   const stop_check& stopped) {
  request_header header{wanted, ranges.size()};
  TOWPATH_CHECK(send_checked(connection, {{&header, sizeof header}}, stopped));
  return send_checked(connection, {{const_cast<remote_range*>(ranges.data()), ranges.size_bytes()}},
                      stopped);
}

status serve_ranges(stream& connection, const request_header& header, const arena* exported) {
  if (exported == nullptr || header.region > max_ranges)
    return fail(errc::protocol, "the peer asked for memory that is not exported");
  std::vector<remote_range> ranges(header.region);
  TOWPATH_CHECK(receive_checked(connection, {{ranges.data(), std::span{ranges}.size_bytes()}}, {}));
  std::vector<iovec> pieces;
  for (const auto& range : ranges) {
    const bool guards = range.part == arena_part::guards;
    const auto& file = guards ? exported->guards() : exported->bytes();
    if (guards != (header.wanted == verb::read_guards) ||
        (guards && range.size != sizeof(std::uint64_t)) || range.offset > file.size() ||
        range.size > file.size() - range.offset)
      return fail(errc::protocol, "the peer asked for a range outside the arena");
    pieces.push_back({file.data() + range.offset, range.size});
  }
  if (header.wanted == verb::read_guards)
    return send_guards(connection, *exported, ranges);
  if (header.wanted == verb::read_records)
    return connection.write_all(pieces);
  TOWPATH_CHECK(receive_checked(connection, pieces, {}));
  return connection.write_value(std::byte{1});
}

} // namespace

void exposed_tensor::withdraw() {
  withdrawn_ = true;
  const std::lock_guard wait{reading_};
}

status exposed_tensor::send(stream& connection, byte_range range) {
  if (range.begin > range.end || range.end > tensor_.bytes())
    return fail(errc::protocol, "the peer asked for a range outside the tensor");
  running_checksum sum;
  for (std::size_t index = 0; index < range.pieces(piece_bytes); ++index) {
    auto runs = runs_of(tensor_, range.piece(index, piece_bytes));
    const bool lends = runs.size() * min_lent_run <= piece_bytes && range.size() >= piece_bytes;
    bool hashed = false;
    for (std::span rest{runs}; !rest.empty();) {
      std::unique_lock lock{reading_};
      if (withdrawn_)
        return fail(errc::stale_handle, "the tensor was withdrawn");
      if (!std::exchange(hashed, true))
        sum.add(runs);
      // What the owner writes to lent pages after a withdrawal fails the checksum.
      TOWPATH_TRY(moved, lends ? connection.lend_some(rest) : connection.write_some(rest));
      lock.unlock();
      TOWPATH_CHECK(connection.send_lent());
      if (!moved)
        TOWPATH_CHECK(connection.wait(true));
    }
  }
  return connection.write_value(sum.value());
}

status serve_request(stream& connection, const arena* exported, const tensor_finder& find) {
  request_header header;
  TOWPATH_CHECK(receive_checked(connection, {{&header, sizeof header}}, {}));
  if (header.wanted >= verb::read_guards && header.wanted <= verb::read_records)
    return serve_ranges(connection, header, exported);
  const auto tensor = header.wanted == verb::pull ? find(header.region) : nullptr;
  if (!tensor)
    return fail(errc::stale_handle, "the peer asked for a tensor that is not exposed");
  return tensor->send(connection, header.range);
}

status request_pull(stream& connection, const pull_request& request, const stop_check& stopped) {
  request_header header{verb::pull, request.source.region, request.range};
  TOWPATH_CHECK(send_checked(connection, {{&header, sizeof header}}, stopped));
  running_checksum sum;
  for (std::size_t index = 0; index < request.range.pieces(piece_bytes); ++index) {
    if (stopped && stopped())
      return fail(errc::cancelled, "the transfer was stopped");
    TOWPATH_CHECK(fill_piece(request.destination, request.range.piece(index, piece_bytes),
                             request.kernels.cached, [&](const std::vector<iovec>& runs) -> status {
                               TOWPATH_CHECK(connection.read_all(runs, stopped));
                               sum.add(runs);
                               return {};
                             }));
  }
  return expect_checksum(connection, sum, stopped);
}

status request_ranges(stream& connection, transfer_direction direction,
                      std::span<const remote_range> ranges, std::span<std::byte> local,
                      const stop_check& stopped) {
  const bool writing = direction == transfer_direction::write;
  TOWPATH_CHECK(
      send_ranges(connection, writing ? verb::write : verb::read_guards, ranges, stopped));
  if (!writing)
    return receive_checked(connection, {{local.data(), local.size()}}, stopped);
  TOWPATH_CHECK(send_checked(connection, {{local.data(), local.size()}}, stopped));
  std::byte acknowledged{};
  return connection.read_value(acknowledged, stopped);
}

status stream_records(stream& connection, std::span<const remote_range> ranges,
                      const std::function<status(const byte_source&)>& consume,
                      const stop_check& stopped) {
  TOWPATH_CHECK(send_ranges(connection, verb::read_records, ranges, stopped));
  return consume([&](std::span<std::byte> into) {
    return connection.read_all({{into.data(), into.size()}}, stopped);
  });
}

} // namespace towpath::tcp
