#include <towpath/transports/tcp/data_server.hpp>

#include <towpath/core/fail.hpp>

namespace towpath::tcp {
namespace {

// Below this, pinning a run's pages costs more than copying them.
constexpr std::uint64_t min_lent_run = 16 * kib;

constexpr std::uint64_t max_ranges = std::uint64_t{1} << 20U;

result<std::vector<iovec>> locate(const arena& exported, verb wanted,
                                  const std::vector<remote_range>& ranges) {
  std::vector<iovec> pieces;
  for (const auto& range : ranges) {
    const bool guards = range.part == arena_part::guards;
    const auto memory = memory_of(exported, range.part);
    if (guards != (wanted == verb::read_guards) ||
        (guards && range.size != sizeof(std::uint64_t)) || range.offset > memory.size() ||
        range.size > memory.size() - range.offset)
      return fail(errc::protocol, "the peer asked for a range outside the arena");
    pieces.push_back({memory.data() + range.offset, range.size});
  }
  return pieces;
}

/// They are copied first, since the owner may advance a guard while it is sent, and that must not
/// fail the checksum.
std::vector<std::uint64_t> generations_of(const arena& exported,
                                          const std::vector<remote_range>& ranges) {
  std::vector<std::uint64_t> generations;
  generations.reserve(ranges.size());
  for (const auto& range : ranges)
    generations.push_back(
        exported.generation(static_cast<std::uint32_t>(range.offset / sizeof(std::uint64_t))));
  return generations;
}

task<status> serve_ranges(stream& connection, const request_header& header, const arena* exported,
                          const waiter& waits) {
  if (exported == nullptr || header.region > max_ranges)
    co_return fail(errc::protocol, "the peer asked for memory that is not exported");
  std::vector<remote_range> ranges(header.region);
  TOWPATH_CO_CHECK(co_await receive_checked(connection, bytes_of_all(std::span{ranges}), waits));
  TOWPATH_CO_TRY(pieces, locate(*exported, header.wanted, ranges));
  if (header.wanted == verb::read_guards) {
    const auto generations = generations_of(*exported, ranges);
    co_return co_await send_checked(connection, bytes_of_all(std::span{generations}), waits);
  }
  if (header.wanted == verb::read_records)
    co_return co_await connection.write_all(pieces, waits);
  TOWPATH_CO_CHECK(co_await receive_checked(connection, pieces, waits));
  const std::byte acknowledgement{1};
  co_return co_await connection.write_all(bytes_in(acknowledgement), waits);
}

} // namespace

void exposed_tensor::withdraw() {
  withdrawn_ = true;
  const std::lock_guard wait{reading_};
}

task<status> exposed_tensor::send(stream& connection, byte_range range, const waiter& waits) {
  if (range.begin > range.end || range.end > tensor_.bytes())
    co_return fail(errc::protocol, "the peer asked for a range outside the tensor");
  running_checksum sum;
  for (std::size_t index = 0; index < range.pieces(piece_bytes); ++index) {
    if (waits.should_yield())
      TOWPATH_CO_CHECK(co_await waits.yield());
    auto runs = runs_of(tensor_, range.piece(index, piece_bytes));
    const bool lends = runs.size() * min_lent_run <= piece_bytes && range.size() >= piece_bytes;
    auto* unhashed = &sum;
    for (std::span rest{runs}; !rest.empty(); unhashed = nullptr) {
      TOWPATH_CO_TRY(moved, send_some(connection, rest, lends, unhashed));
      if (lends)
        TOWPATH_CO_CHECK(co_await connection.send_lent(waits));
      if (!moved)
        TOWPATH_CO_CHECK(co_await waits.until_ready(connection.descriptor(), true));
    }
  }
  const auto checksum = sum.value();
  co_return co_await connection.write_all(bytes_in(checksum), waits);
}

/// Adds all of `runs` to `sum` first, if there is one.
result<bool> exposed_tensor::send_some(stream& connection, std::span<iovec>& runs, bool lends,
                                       running_checksum* sum) {
  const std::lock_guard lock{reading_};
  if (withdrawn_)
    return fail(errc::stale_handle, "the tensor was withdrawn");
  if (sum != nullptr)
    sum->add(runs);
  // What the owner writes to lent pages after a withdrawal fails the checksum.
  return lends ? connection.lend_some(runs) : connection.write_some(runs);
}

task<status> serve_request(stream& connection, const arena* exported, const tensor_finder& find,
                           const waiter& waits) {
  request_header header;
  TOWPATH_CO_CHECK(co_await receive_checked(connection, bytes_in(header), waits));
  if (header.wanted >= verb::read_guards && header.wanted <= verb::read_records)
    co_return co_await serve_ranges(connection, header, exported, waits);
  const auto tensor = header.wanted == verb::pull ? find(header.region) : nullptr;
  if (!tensor)
    co_return fail(errc::stale_handle, "the peer asked for a tensor that is not exposed");
  co_return co_await tensor->send(connection, header.range, waits);
}

} // namespace towpath::tcp
