#include <towpath/transports/tcp/data_client.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/messages/transfer.hpp>
#include <towpath/transports/ranged_transfer.hpp>
#include <towpath/transports/tcp/data_protocol.hpp>

namespace towpath::tcp {
namespace {

class connection_carrier final : public range_carrier {
public:
  connection_carrier(stream& connection, const waiter& waits)
      : connection_(connection), waits_(waits) {}

  bool streams_reads() const override { return true; }

  task<status> begin(transfer_direction direction, arena_part part,
                     std::span<const remote_range> ranges) override {
    pending_ = direction == transfer_direction::write ? verb::write
               : part == arena_part::guards           ? verb::read_guards
                                                      : verb::read_records;
    const request_header header{pending_, ranges.size()};
    co_return co_await send_checked(connection_, bytes_in(header), waits_, bytes_of_all(ranges));
  }

  task<status> carry(std::span<std::byte> local) override {
    if (pending_ == verb::read_records)
      return connection_.read_all(bytes_of_all(local), waits_);
    return pending_ == verb::write ? write(local)
                                   : receive_checked(connection_, bytes_of_all(local), waits_);
  }

  bool is_writing() const { return pending_ == verb::write; }

private:
  task<status> write(std::span<std::byte> local) {
    TOWPATH_CO_CHECK(co_await send_checked(connection_, bytes_of_all(local), waits_));
    std::byte acknowledgement{};
    TOWPATH_CO_CHECK(co_await connection_.read_all(bytes_in(acknowledgement), waits_));
    pending_ = {};
    co_return status{};
  }

  stream& connection_;
  const waiter& waits_;
  verb pending_{};
};

/// Pulls `range` of the request's source into `into`, which is on the CPU.
task<status> pull_range(stream& connection, const pull_request& request, const tensor_view& into,
                        byte_range range, const waiter& waits) {
  const request_header header{verb::pull, request.source.region, range};
  TOWPATH_CO_CHECK(co_await send_checked(connection, bytes_in(header), waits));
  const bool in_place = has_long_runs(into);
  byte_buffer bounce(in_place ? 0 : std::min(range.size(), piece_bytes));
  running_checksum sum;
  std::vector<iovec> unread;
  for (std::size_t index = 0; index < range.pieces(piece_bytes); ++index) {
    TOWPATH_CO_CHECK(waits.check());
    const auto piece = range.piece(index, piece_bytes);
    const auto runs =
        in_place ? runs_of(into, piece) : std::vector(1, iovec{bounce.data(), piece.size()});
    unread = runs;
    TOWPATH_CO_CHECK(co_await connection.read_all(unread, waits));
    sum.add(runs);
    if (!in_place)
      scatter(into, bounce.data(), piece, {request.kernels.cached, 1});
  }
  std::uint64_t sent = 0;
  TOWPATH_CO_CHECK(co_await connection.read_all(bytes_in(sent), waits));
  co_return compare_checksums(sent, sum);
}

task<status> fill_and_upload(stream& connection, const pull_request& request,
                             gpu::staging_pipeline& pieces, const waiter& waits) {
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    TOWPATH_CO_TRY(staged, pieces.await_buffer(index));
    TOWPATH_CO_CHECK(co_await pull_range(connection, request, staged, pieces.piece(index), waits));
    TOWPATH_CO_CHECK(pieces.queue(index, true));
  }
  co_return status{};
}

task<status> pull_to_gpu(stream& connection, const pull_request& request, const waiter& waits) {
  TOWPATH_CO_TRY(pieces,
                 gpu::staging_pipeline::open(*request.gpu.way, request.destination, request.range));
  const auto outcome = co_await fill_and_upload(connection, request, pieces, waits);
  co_return pieces.finish(outcome);
}

} // namespace

task<result<transfer_report>> data_client::transfer(const transfer_request& request,
                                                    const waiter& waits) {
  TOWPATH_CO_TRY(connection, co_await take_connection(waits));
  connection_carrier carrier{*connection, waits};
  auto report = co_await transfer_by_ranges(remote_, request, carrier, waits.stopped);
  give_back(connection, bool{report});
  // Its bytes may still land. Closing keeps the peer from reusing the space before they have.
  if (carrier.is_writing())
    close_channel_(fail(errc::io, "a write was cut short: {}", report.error().message));
  co_return report;
}

task<result<transfer_report>> data_client::pull(const pull_request& request, const waiter& waits) {
  TOWPATH_CO_TRY(connection, co_await take_connection(waits));
  status outcome;
  if (gpu::holds(request.destination))
    outcome = co_await pull_to_gpu(*connection, request, waits);
  else
    outcome = co_await pull_range(*connection, request, request.destination, request.range, waits);
  give_back(connection, bool{outcome});
  if (!outcome)
    co_return outcome.error();
  co_return transfer_report{};
}

void data_client::shut() {
  const std::lock_guard lock{mutex_};
  shut_ = true;
  for (const auto& each : connections_)
    each->shut();
}

task<result<std::shared_ptr<stream>>> data_client::take_connection(const waiter& waits) {
  {
    const std::lock_guard lock{mutex_};
    if (shut_)
      co_return closed_channel();
    if (!idle_.empty()) {
      auto reused = std::move(idle_.back());
      idle_.pop_back();
      co_return reused;
    }
  }
  TOWPATH_CO_TRY(dialed, co_await dial_stream(ticket_, role::data, tls_, waits));
  const std::lock_guard lock{mutex_};
  if (shut_)
    co_return closed_channel();
  connections_.insert(dialed.connection);
  co_return dialed.connection;
}

void data_client::give_back(const std::shared_ptr<stream>& connection, bool in_step) {
  const std::lock_guard lock{mutex_};
  if (in_step)
    return idle_.push_back(connection);
  connection->shut();
  connections_.erase(connection);
}

} // namespace towpath::tcp
