#include <towpath/transports/ranged_transfer.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/paged_copy.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/transports/arena.hpp>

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

/// Adds where a record's tile groups lie in its extents. Only those bytes are the caller's to move.
void add_ranges(const packed_layout& layout, std::span<const extent> extents,
                std::vector<remote_range>& ranges) {
  std::uint64_t extent_start = 0;
  for (const auto& group : layout.groups) {
    const auto end = group.packed_offset + group.tiles * group.tile_bytes();
    for (auto at = group.packed_offset; at < end;) {
      for (; at >= extent_start + extents.front().size; extents = extents.subspan(1))
        extent_start += extents.front().size;
      const auto offset = arena::offset_of(extents.front()) + (at - extent_start);
      const auto size = std::min(end, extent_start + extents.front().size) - at;
      if (!ranges.empty() && ranges.back().offset + ranges.back().size == offset)
        ranges.back().size += size;
      else
        ranges.push_back({arena_part::bytes, offset, size});
      at += size;
    }
  }
}

/// Spans that put a record's tile groups end to end at `buffer`. The gaps between are never
/// touched.
void add_spans(const packed_layout& layout, std::byte*& buffer, packed_records& records) {
  records.first_span.push_back(static_cast<std::uint32_t>(records.spans.size()));
  std::uint64_t end = 0;
  for (const auto& group : layout.groups) {
    const auto size = group.tiles * group.tile_bytes();
    records.spans.emplace_back(buffer, group.packed_offset - end);
    records.spans.emplace_back(buffer, size);
    buffer += size;
    end = group.packed_offset + size;
  }
}

/// The buffer that records pass through, and what packs them: the CPU, or the request's GPU.
class batch_buffer {
public:
  explicit batch_buffer(const transfer_request& request) : request_(request) {}

  result<std::byte*> reserve(std::size_t size) {
    if (!request_.gpu) {
      bytes_.resize(size);
      return bytes_.data();
    }
    TOWPATH_TRY(mine, request_.gpu.way->take_lane());
    lane_ = mine;
    TOWPATH_TRY(pinned, lane_->staging.of_size(size));
    return gpu::pointer_to(pinned);
  }

  result<std::vector<std::uint64_t>> copy(std::span<const std::int64_t> pages,
                                          const packed_records& records,
                                          const std::function<bool()>& stopped) const {
    const auto direction = request_.direction == transfer_direction::write ? copy_direction::pack
                                                                           : copy_direction::unpack;
    if (lane_ && !(stopped && stopped()))
      return gpu::paged_copy(*lane_, direction, *request_.layout, pages, records, request_.kernels);
    // The other cores are better left to the network.
    if (auto checksums = lane_ ? std::nullopt
                               : packed_copy(direction, *request_.layout, pages, records,
                                             request_.kernels, stopped, {.threads = 1}))
      return std::move(*checksums);
    return transfer_stopped();
  }

private:
  const transfer_request& request_;
  byte_buffer bytes_;
  std::shared_ptr<gpu::lane> lane_;
};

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
  const auto& layout = *request.layout;
  const std::span pages{request.pages};
  const bool writing = request.direction == transfer_direction::write;
  if (writing) {
    TOWPATH_CO_TRY(current, co_await count_current(request.remote, carrier));
    if (current != pages.size())
      co_return fail(errc::stale_handle, "the space to write to is no longer leased");
  }
  const auto batch =
      std::max<std::uint64_t>(batch_bytes / std::max<std::uint64_t>(layout.record_bytes, 1), 1);
  batch_buffer packer{request};
  TOWPATH_CO_TRY(buffer, packer.reserve(std::min(batch, pages.size()) * layout.record_bytes));
  transfer_report report;
  const bool streams = carrier.streams_reads() && !writing;
  std::span extents{request.remote.extents};
  for (std::size_t first = 0, end = 0; first < pages.size(); first = end) {
    std::vector<remote_range> ranges;
    for (;
         end < pages.size() && (streams ? ranges.size() < ranges_per_stream : end < first + batch);
         ++end) {
      add_ranges(layout, extents, ranges);
      extents = extents.subspan(request.remote.locations[end].extents);
    }
    if (!writing)
      TOWPATH_CO_CHECK(co_await carrier.begin(request.direction, arena_part::bytes, ranges));
    for (auto at = first; at < end; at += batch) {
      const auto some = pages.subspan(at, std::min(batch, end - at));
      packed_records records;
      auto* filled = buffer;
      for (std::size_t added = 0; added < some.size(); ++added)
        add_spans(layout, filled, records);
      const std::span local{buffer, filled};
      if (!writing)
        TOWPATH_CO_CHECK(co_await carrier.carry(local));
      TOWPATH_CO_TRY(checksums, packer.copy(some, records, stopped));
      report.checksums.insert(report.checksums.end(), checksums.begin(), checksums.end());
      // A write begins only once it is packed, so that a stop until then leaves nothing half sent.
      if (writing) {
        TOWPATH_CO_CHECK(co_await carrier.begin(request.direction, arena_part::bytes, ranges));
        TOWPATH_CO_CHECK(co_await carrier.carry(local));
      }
    }
  }
  TOWPATH_CO_TRY(current, co_await count_current(request.remote, carrier));
  report.current = current;
  co_return report;
}

} // namespace towpath
