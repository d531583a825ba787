#include <towpath/core/copy/packed_copy.hpp>

#include <towpath/core/os/thread_pool.hpp>
#include <towpath/core/units.hpp>

#include <array>
#include <atomic>
#include <cstring>

namespace towpath {
namespace {

// Groups of this size lie in pages of their own, which the processor first has to look up.
// Prefetching the ends of several groups at once makes those look-ups overlap.
constexpr std::uint64_t min_far_group_bytes = 16 * kib;
constexpr std::size_t groups_looked_up_at_once = 8;

constexpr std::uint64_t max_cached_group_bytes = 128 * kib;

// By integer, since the address may lie outside any object.
void prefetch(const std::byte* at, std::uint64_t ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(at) + ahead));
}

/// Walks forward through the spans of one record.
class record_cursor {
public:
  explicit record_cursor(const std::span<std::byte>* first) : span_(first) {}

  /// The bytes from `offset` to the end of its span. Offsets never decrease.
  std::span<std::byte> at(std::uint64_t offset) {
    for (; offset >= start_ + span_->size(); ++span_)
      start_ += span_->size();
    return span_->subspan(offset - start_);
  }

private:
  const std::span<std::byte>* span_;
  std::uint64_t start_ = 0;
};

/// Moves the tiles of one group.
class tile_mover {
public:
  tile_mover(copy_direction direction, const copy_kernel& kernel, const tile_group& group)
      : pack_(direction == copy_direction::pack), kernel_(kernel), group_(group),
        bytes_(group.tile_bytes()), row_bytes_(std::uint64_t{group.columns} * group.element_bytes),
        dense_rows_(group.columns == 1 || group.column_stride == group.element_bytes) {
    const bool dense = group.rows == 1 || group.row_stride == static_cast<std::int64_t>(row_bytes_);
    run_bytes_ = !dense_rows_ ? group.element_bytes : dense ? bytes_ : row_bytes_;
  }

  /// Returns the tile's checksum. `next_tile` is where the work continues.
  std::uint64_t move(std::byte* tile, const std::byte* next_tile, std::uint64_t position,
                     record_cursor& record) const {
    std::uint64_t sum = 0;
    for (std::uint64_t done = 0; done < bytes_;) {
      const auto packed = record.at(position + done);
      const auto size = kernel_share(done, packed.size());
      if (size == 0) {
        sum += move_chunk(tile, done, position, record);
        done += checksum_chunk;
        continue;
      }
      const bool one_run = run_bytes_ == bytes_;
      const run_move job{.packed = packed.data(),
                         .run = one_run ? tile + done : address_of(tile, done - done % run_bytes_),
                         .into_run = one_run ? 0 : done % run_bytes_,
                         .run_bytes = one_run ? size : run_bytes_,
                         .run_stride = one_run ? 0 : group_.row_stride,
                         .size = size,
                         .position = position + done,
                         .packed_ahead = prefetch_distance,
                         .run_ahead = distance_ahead(tile, next_tile)};
      sum += pack_ ? kernel_.pack(job) : kernel_.unpack(job);
      done += size;
    }
    return sum;
  }

  /// Whether the tiles' rows take turns in one piece of memory, and are whole cache lines.
  bool interleaves() const {
    const auto row_bytes = static_cast<std::int64_t>(row_bytes_);
    return dense_rows_ && bytes_ != 0 && row_bytes_ % cache_line == 0 && group_.tiles > 1 &&
           group_.tile_stride == row_bytes && group_.row_stride == row_bytes * group_.tiles;
  }

  /// Packs tiles that interleave, up to `step` bytes of each in turn, while it fetches their memory
  /// in order. `packed` has room for all of them, and `next_group` is where the work continues.
  void pack_in_strips(std::byte* first, const std::byte* next_group, std::byte* packed,
                      std::uint64_t step, std::span<std::uint64_t> sums) const {
    const auto group_bytes = group_.tiles * bytes_;
    const auto strip_bytes = group_.tiles * round_up(step, row_bytes_);
    auto fetched = std::min(std::max<std::uint64_t>(strip_bytes, prefetch_distance), group_bytes);
    run_move job{.run_bytes = row_bytes_,
                 .run_stride = group_.row_stride,
                 .packed_ahead = prefetch_distance};
    for (std::uint64_t done = 0; done < bytes_; done += step) {
      auto* row = first + static_cast<std::int64_t>(done / row_bytes_) * group_.row_stride;
      job.into_run = done % row_bytes_;
      job.size = std::min(step, bytes_ - done);
      for (std::uint32_t tile = 0; tile < group_.tiles; ++tile, fetched += job.size) {
        job.packed = packed + tile * bytes_ + done;
        job.position = group_.packed_offset + tile * bytes_ + done;
        job.run = row + tile * row_bytes_;
        job.later_runs =
            fetched < group_bytes ? first + fetched : next_group + (fetched - group_bytes);
        sums[tile] += kernel_.pack(job);
      }
    }
  }

private:
  /// How much from `done` on the vector kernel can take, given `room` packed bytes in a row.
  std::uint64_t kernel_share(std::uint64_t done, std::uint64_t room) const {
    if (!dense_rows_ || (run_bytes_ != bytes_ && run_bytes_ % cache_line != 0))
      return 0;
    const auto left = bytes_ - done;
    if (left <= room && left % cache_line == 0)
      return left;
    return std::min(left, room) / checksum_chunk * checksum_chunk;
  }

  std::ptrdiff_t distance_ahead(const std::byte* tile, const std::byte* next_tile) const {
    if (bytes_ <= 2 * prefetch_distance)
      return static_cast<std::ptrdiff_t>(reinterpret_cast<std::uintptr_t>(next_tile) -
                                         reinterpret_cast<std::uintptr_t>(tile));
    if (run_bytes_ > 2 * prefetch_distance)
      return prefetch_distance;
    return static_cast<std::ptrdiff_t>(divide_up(prefetch_distance, run_bytes_)) *
           group_.row_stride;
  }

  /// `offset` is that of an element's first byte.
  std::byte* address_of(std::byte* tile, std::uint64_t offset) const {
    if (offset == 0)
      return tile;
    const auto row = static_cast<std::int64_t>(offset / row_bytes_);
    const auto column = static_cast<std::int64_t>(offset % row_bytes_ / group_.element_bytes);
    return tile + row * group_.row_stride + column * group_.column_stride;
  }

  /// The path for any strides, and for a chunk that lies in several spans.
  std::uint64_t move_chunk(std::byte* tile, std::uint64_t begin, std::uint64_t position,
                           record_cursor& record) const {
    alignas(cache_line) std::array<std::byte, checksum_chunk> chunk;
    const auto size = std::min<std::uint64_t>(checksum_chunk, bytes_ - begin);
    const auto exchange = [&](bool into_chunk, const auto& stretch_at) {
      for (std::uint64_t at = 0; at < size;) {
        const std::span<std::byte> stretch = stretch_at(begin + at);
        const auto count = std::min(stretch.size(), size - at);
        if (into_chunk)
          std::memcpy(chunk.data() + at, stretch.data(), count);
        else
          std::memcpy(stretch.data(), chunk.data() + at, count);
        at += count;
      }
    };
    const auto local = [&](std::uint64_t offset) {
      return std::span{address_of(tile, offset), run_bytes_ - offset % run_bytes_};
    };
    const auto packed = [&](std::uint64_t offset) { return record.at(position + offset); };
    if (pack_) {
      exchange(true, local);
      exchange(false, packed);
    } else {
      exchange(true, packed);
      exchange(false, local);
    }
    return kernel_.checksum(chunk.data(), size, position + begin);
  }

  bool pack_;
  const copy_kernel& kernel_;
  const tile_group& group_;
  std::uint64_t bytes_;
  std::uint64_t row_bytes_;
  bool dense_rows_;
  std::uint64_t run_bytes_;
};

std::uint64_t checksum_of_tile(const copy_kernel& kernel, record_cursor& record,
                               std::uint64_t begin, std::uint64_t bytes) {
  std::uint64_t sum = 0;
  alignas(cache_line) std::array<std::byte, checksum_chunk> chunk;
  for (auto position = begin; position < begin + bytes; position += checksum_chunk) {
    const auto size = std::min<std::uint64_t>(checksum_chunk, begin + bytes - position);
    for (std::uint64_t at = 0; at < size;) {
      const auto stretch = record.at(position + at);
      const auto count = std::min(stretch.size(), size - at);
      std::memcpy(&chunk[std::exchange(at, at + count)], stretch.data(), count);
    }
    sum += kernel.checksum(chunk.data(), size, position);
  }
  return sum;
}

/// One call of `packed_copy`. An item is one group of one record.
struct packed_job {
  copy_direction direction;
  const packed_layout& layout;
  std::span<const std::int64_t> pages;
  const packed_records& records;
  const copy_kernel& kernel;
  bool streams;
  std::vector<std::uint64_t>& checksums;

  std::byte* first_tile(std::size_t record, std::size_t group) const {
    while (group >= layout.groups.size()) {
      group -= layout.groups.size();
      record = std::min(record + 1, pages.size() - 1);
    }
    return layout.groups[group].data + pages[record] * layout.groups[group].page_stride;
  }

  void move_items(std::size_t begin, std::size_t end) const {
    const auto groups = layout.groups.size();
    // Summed here first, because an atomic add would drain the store buffers after every tile.
    std::vector<std::uint64_t> sums(layout.checksums);
    for (auto record = begin / groups; record * groups < end; ++record) {
      const auto first = std::max(begin, record * groups) - record * groups;
      const auto last = std::min(end - record * groups, groups);
      record_cursor cursor{&records.spans[records.first_span[record]]};
      for (auto group = first; group < last; ++group)
        move_group(record, group, cursor, sums);
      for (std::size_t index = 0; index < sums.size(); ++index) {
        auto& total = checksums[record * sums.size() + index];
        if (last - first == groups)
          total = std::exchange(sums[index], 0);
        else
          std::atomic_ref{total} += std::exchange(sums[index], 0);
      }
    }
    kernel.fence();
  }

  void move_group(std::size_t record, std::size_t index, record_cursor& cursor,
                  std::vector<std::uint64_t>& sums) const {
    const auto& group = layout.groups[index];
    const tile_mover mover{direction, kernel, group};
    auto* tile = first_tile(record, index);
    const auto bytes = group.tiles * group.tile_bytes();
    if (bytes >= min_far_group_bytes && index % groups_looked_up_at_once == 0)
      for (std::size_t ahead = 1; ahead <= groups_looked_up_at_once; ++ahead) {
        prefetch(first_tile(record, index + ahead), 0);
        prefetch(first_tile(record, index + ahead), bytes - 1);
      }
    if (direction == copy_direction::pack && mover.interleaves() &&
        (streams || bytes <= max_cached_group_bytes))
      if (const auto packed = cursor.at(group.packed_offset); packed.size() >= bytes)
        // Strips of one chunk stay in the nearest cache, but ordinary stores are faster in order.
        return mover.pack_in_strips(tile, first_tile(record, index + 1), packed.data(),
                                    streams ? checksum_chunk : group.tile_bytes(),
                                    std::span{sums}.subspan(group.first_checksum));
    for (std::uint32_t number = 0; number < group.tiles; ++number) {
      auto* next =
          number + 1 < group.tiles ? tile + group.tile_stride : first_tile(record, index + 1);
      sums[group.first_checksum + number] +=
          mover.move(tile, next, group.packed_offset + number * group.tile_bytes(), cursor);
      tile = next;
    }
  }
};

} // namespace

std::optional<std::vector<std::uint64_t>>
packed_copy(copy_direction direction, const packed_layout& layout,
            std::span<const std::int64_t> pages, const packed_records& records,
            const copy_kernels& kernels, const std::function<bool()>& stopped,
            const copy_options& options) {
  std::vector<std::uint64_t> checksums(pages.size() * layout.checksums);
  std::uint64_t bytes_per_record = 0;
  for (const auto& group : layout.groups)
    bytes_per_record += group.tiles * group.tile_bytes();
  if (bytes_per_record == 0)
    return checksums;

  const auto plan = plan_copy(kernels, bytes_per_record * pages.size(), options);
  const bool streams = plan.kernel.pack == kernels.streaming.pack;
  const packed_job job{direction, layout, pages, records, plan.kernel, streams, checksums};
  const auto items = pages.size() * layout.groups.size();
  const auto items_per_task = divide_up(copy_piece_bytes * layout.groups.size(), bytes_per_record);
  std::atomic<bool> cut_short{false};
  parallel_for(divide_up(items, items_per_task), plan.threads, [&](std::size_t task) {
    if (cut_short || (stopped && stopped()))
      cut_short = true;
    else
      job.move_items(task * items_per_task, std::min(items, (task + 1) * items_per_task));
  });
  if (cut_short)
    return std::nullopt;
  return checksums;
}

std::vector<std::uint64_t> packed_checksums(const packed_layout& layout,
                                            const packed_records& records,
                                            const copy_kernels& kernels) {
  const auto count = records.first_span.size();
  std::vector<std::uint64_t> checksums(count * layout.checksums);
  parallel_for(count, plan_copy(kernels, count * layout.record_bytes).threads, [&](auto record) {
    record_cursor cursor{&records.spans[records.first_span[record]]};
    for (const auto& group : layout.groups)
      for (std::uint32_t tile = 0; tile < group.tiles; ++tile)
        checksums[record * layout.checksums + group.first_checksum + tile] +=
            checksum_of_tile(kernels.cached, cursor,
                             group.packed_offset + tile * group.tile_bytes(), group.tile_bytes());
  });
  return checksums;
}

} // namespace towpath
