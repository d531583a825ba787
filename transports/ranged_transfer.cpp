#include <towpath/transports/ranged_transfer.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/transports/arena.hpp>
#include <towpath/transports/record_batches.hpp>

#include <algorithm>

namespace towpath {
namespace {

constexpr std::uint64_t batch_bytes = 2 * mib;
constexpr std::size_t ranges_per_stream = 65536;

/// How many leading locations still have their generation.
task<result<std::size_t>> count_current(const location_list& remote, range_carrier& carrier) {
  std::vector<remote_range> ranges;
  ranges.reserve(remote.locations.size());
  for (const auto& place : remote.locations)
    ranges.push_back(
        {arena_part::guards, place.guard * sizeof(std::uint64_t), sizeof(std::uint64_t)});
  std::vector<std::uint64_t> generations(ranges.size());
  const auto bytes = std::as_writable_bytes(std::span{generations});
  TOWPATH_CO_CHECK(co_await carrier.begin(transfer_direction::read, arena_part::guards, ranges));
  TOWPATH_CO_CHECK(co_await carrier.carry(bytes));
  co_return static_cast<std::size_t>(
      std::ranges::mismatch(generations, remote.locations, {}, {}, &location::generation).in1 -
      generations.begin());
}

/// The buffer that records pass through, and the GPU's lane that packs them, if they are on one.
struct batch_buffer {
  status reserve(const transfer_request& request, std::size_t size) {
    if (!request.gpu) {
      bytes.resize(size);
      data = bytes.data();
      return {};
    }
    TOWPATH_TRY(mine, request.gpu.way->take_lane());
    lane = mine;
    TOWPATH_TRY(pinned, lane->staging.of_size(size));
    data = gpu::pointer_to(pinned);
    return {};
  }

  byte_buffer bytes;
  std::shared_ptr<gpu::lane> lane;
  std::byte* data = nullptr;
};

/// Moves the batches from `first` up to `last`.
task<status> move_batches(record_batches& batches, std::size_t first, std::size_t last,
                          transfer_direction direction, const batch_buffer& buffer,
                          range_carrier& carrier, const std::function<bool()>& stopped) {
  const bool writing = direction == transfer_direction::write;
  const bool streams = carrier.streams_reads() && !writing;
  for (auto end = first; first < last; first = end) {
    std::vector<remote_range> ranges;
    while (end < last && (end == first || (streams && ranges.size() < ranges_per_stream)))
      batches.add_ranges(end++, ranges);
    if (!writing)
      TOWPATH_CO_CHECK(co_await carrier.begin(direction, arena_part::bytes, ranges));
    for (auto at = first; at < end; ++at) {
      const std::span local{buffer.data, batches.bytes_of(at)};
      if (!writing)
        TOWPATH_CO_CHECK(co_await carrier.carry(local));
      // The other cores are better left to the network.
      TOWPATH_CO_CHECK(batches.copy(at, buffer.data, buffer.lane.get(), 1, stopped));
      // A write begins only once it is packed, so that a stop until then leaves nothing half sent.
      if (writing) {
        TOWPATH_CO_CHECK(co_await carrier.begin(direction, arena_part::bytes, ranges));
        TOWPATH_CO_CHECK(co_await carrier.carry(local));
      }
    }
  }
  co_return status{};
}

/// Never suspends.
class blocking_carrier final : public range_carrier {
public:
  explicit blocking_carrier(const range_mover& move) : move_(move) {}

  bool streams_reads() const override { return false; }

  task<status> begin(transfer_direction direction, arena_part,
                     std::span<const remote_range> ranges) override {
    direction_ = direction;
    ranges_ = ranges;
    co_return status{};
  }

  task<status> carry(std::span<std::byte> local) override {
    co_return move_(direction_, ranges_, local);
  }

private:
  const range_mover& move_;
  transfer_direction direction_{};
  std::span<const remote_range> ranges_;
};

} // namespace

arena_shape shape_of(const arena& exported) {
  return exported.shape();
}

std::span<std::byte> memory_of(const arena& exported, arena_part part) {
  const auto& file = part == arena_part::guards ? exported.guards() : exported.bytes();
  return {file.data(), file.size()};
}

result<transfer_report> ranged_transfer(const arena_shape& remote, const transfer_request& request,
                                        const range_mover& move,
                                        const std::function<bool()>& stopped) {
  blocking_carrier carrier{move};
  return transfer_by_ranges(remote, request, carrier, stopped).run();
}

task<result<transfer_report>> transfer_by_ranges(const arena_shape& remote,
                                                 const transfer_request& request,
                                                 range_carrier& carrier,
                                                 const std::function<bool()>& stopped) {
  TOWPATH_CO_CHECK(remote.check(request));
  const auto records = request.pages.size();
  if (request.direction == transfer_direction::write) {
    TOWPATH_CO_TRY(current, co_await count_current(request.remote, carrier));
    if (current != records)
      co_return write_lease_ended();
  }
  record_batches batches{request, batch_bytes};
  batch_buffer buffer;
  TOWPATH_CO_CHECK(buffer.reserve(request, batches.largest()));
  transfer_report report;
  const auto ends = batches.stage_ends();
  for (std::size_t stage = 0; stage < ends.size(); ++stage) {
    TOWPATH_CO_CHECK(co_await move_batches(batches, stage == 0 ? 0 : ends[stage - 1], ends[stage],
                                           request.direction, buffer, carrier, stopped));
    TOWPATH_CO_TRY(current, co_await count_current(request.remote, carrier));
    report.current = current;
    if (current == records && request.on_stage && !request.stage_ends.empty())
      request.on_stage(stage);
  }
  report.checksums = batches.take_checksums();
  co_return report;
}

} // namespace towpath
