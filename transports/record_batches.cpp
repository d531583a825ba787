#include <towpath/transports/record_batches.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/paged_copy.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/transports/arena.hpp>

#include <algorithm>

namespace towpath {
namespace {

// This keeps a batch of tiny tiles from becoming an endless list of ranges.
constexpr std::uint64_t max_groups_per_batch = 65536;

/// Adds where a record's tile groups lie in its extents. Only those bytes are the caller's to move.
void add_record(const packed_layout& layout, std::span<const extent> extents,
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

tile_group part_of(tile_group group, std::uint32_t first, std::uint32_t tiles) {
  group.data += first * group.tile_stride;
  group.packed_offset += first * group.tile_bytes();
  group.first_checksum += first;
  group.tiles = tiles;
  return group;
}

/// How many things of `size` bytes go into a batch, out of `count`. It is never none.
std::uint64_t how_many_fit(std::uint64_t batch_bytes, std::uint64_t size, std::uint64_t count) {
  return std::max<std::uint64_t>(std::min(batch_bytes / size, count), 1);
}

} // namespace

record_batches::record_batches(const transfer_request& request, std::uint64_t batch_bytes)
    : request_(request), checksums_(request.pages.size() * request.layout->checksums) {
  std::size_t extents = 0;
  for (const auto& place : request.remote.locations)
    first_extents_.push_back(std::exchange(extents, extents + place.extents));
  const std::span groups{request.layout->groups};
  if (request.stage_ends.empty())
    add_stage(groups, batch_bytes);
  std::uint32_t begin = 0;
  for (const auto end : request.stage_ends) {
    add_stage(groups.subspan(begin, end - begin), batch_bytes);
    begin = end;
  }
}

std::uint64_t record_batches::largest_tile(const packed_layout& layout) {
  std::uint64_t largest = 0;
  for (const auto& group : layout.groups)
    largest = std::max(largest, group.tile_bytes());
  return largest;
}

void record_batches::add_stage(std::span<const tile_group> groups, std::uint64_t batch_bytes) {
  slice open;
  for (const auto& group : groups) {
    const auto tile_bytes = group.tile_bytes();
    for (std::uint32_t done = 0; done < group.tiles && tile_bytes != 0;) {
      const auto tiles =
          static_cast<std::uint32_t>(how_many_fit(batch_bytes, tile_bytes, group.tiles - done));
      if (open.bytes != 0 && open.bytes + tiles * tile_bytes > batch_bytes)
        add_slice(std::exchange(open, {}), batch_bytes);
      open.layout.groups.push_back(part_of(group, done, tiles));
      open.bytes += tiles * tile_bytes;
      done += tiles;
    }
  }
  if (open.bytes != 0)
    add_slice(std::move(open), batch_bytes);
  stage_ends_.push_back(batches_.size());
}

void record_batches::add_slice(slice made, std::uint64_t batch_bytes) {
  auto& layout = made.layout;
  layout.record_bytes = request_.layout->record_bytes;
  made.first_checksum =
      std::ranges::min(layout.groups, {}, &tile_group::first_checksum).first_checksum;
  for (auto& group : layout.groups) {
    group.first_checksum -= made.first_checksum;
    layout.checksums = std::max(layout.checksums, group.first_checksum + group.tiles);
  }
  const auto count = request_.pages.size();
  const auto most =
      how_many_fit(batch_bytes, made.bytes, max_groups_per_batch / layout.groups.size());
  for (std::size_t first = 0; first < count; first += most)
    batches_.push_back({slices_.size(), first, std::min(most, count - first)});
  largest_ = std::max(largest_, std::min(most, count) * made.bytes);
  slices_.push_back(std::move(made));
}

std::uint64_t record_batches::bytes_of(std::size_t index) const {
  return batches_[index].records * slices_[batches_[index].slice].bytes;
}

void record_batches::add_ranges(std::size_t index, std::vector<remote_range>& ranges) const {
  const auto& [part, first, records] = batches_[index];
  for (auto record = first; record < first + records; ++record)
    add_record(slices_[part].layout,
               std::span{request_.remote.extents}.subspan(first_extents_[record]), ranges);
}

status record_batches::copy(std::size_t index, std::byte* buffer, gpu::lane* lane, unsigned threads,
                            const gpu::stop_check& stopped) {
  const auto& [part, first, count] = batches_[index];
  const auto& layout = slices_[part].layout;
  const auto pages = std::span{request_.pages}.subspan(first, count);
  const auto direction = request_.direction == transfer_direction::write ? copy_direction::pack
                                                                         : copy_direction::unpack;
  packed_records records;
  for (std::size_t added = 0; added < count; ++added)
    add_spans(layout, buffer, records);
  std::optional<std::vector<std::uint64_t>> sums;
  if (lane == nullptr) {
    sums = packed_copy(direction, layout, pages, records, request_.kernels, stopped,
                       {.threads = threads});
  } else if (!(stopped && stopped())) {
    TOWPATH_TRY(taken, gpu::paged_copy(*lane, direction, layout, pages, records, request_.kernels));
    sums = std::move(taken);
  }
  if (!sums)
    return transfer_stopped();
  for (std::size_t record = 0; record < count; ++record) {
    auto* totals =
        &checksums_[(first + record) * request_.layout->checksums + slices_[part].first_checksum];
    for (std::size_t at = 0; at < layout.checksums; ++at)
      totals[at] += (*sums)[record * layout.checksums + at];
  }
  return {};
}

} // namespace towpath
