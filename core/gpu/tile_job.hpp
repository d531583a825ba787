#pragma once

#include <towpath/core/gpu/chunk_hash.hpp>

namespace towpath::gpu {

/// A `tile_group`, in chunks. Strides are in bytes.
struct tile_entry {
  address data;
  std::int64_t page_stride;
  std::int64_t tile_stride;
  std::int64_t row_stride;
  std::int64_t run_stride;
  std::uint64_t packed_offset;
  std::uint32_t tile_bytes;
  std::uint32_t row_bytes;
  /// A whole row, or one element if the row has gaps.
  std::uint32_t run_bytes;
  std::uint32_t first_checksum;
  /// Of a record's chunks, which are counted through all its groups.
  std::uint32_t first_chunk;
  std::uint32_t chunks_per_tile;

  TOWPATH_KERNEL address address_of(address tile, std::uint32_t offset) const {
    const auto in_row = offset % row_bytes;
    return tile + offset / row_bytes * row_stride + in_row / run_bytes * run_stride +
           in_row % run_bytes;
  }
};

struct span_entry {
  address data;
  std::uint64_t size;
};

struct record_entry {
  std::int64_t page;
  std::uint64_t first_span;
};

/// Moves some groups of all records between pages and packed memory, a chunk an item.
struct tile_job {
  static constexpr const char* kernel = "move_tiles";
  /// Enough to fill the bus, and few enough to leave most of the GPU to the engine.
  static constexpr std::uint32_t max_warps = 1024;
  static constexpr std::uint32_t chunk_bytes = 1024;

  /// Arrays of the entries above.
  address groups;
  address records;
  address spans;
  std::uint32_t group_count;
  std::uint32_t record_count;
  std::uint32_t first_chunk;
  std::uint32_t chunks;
  std::uint32_t unit;
  bool pack;
  /// If set, the unit is 16 and all chunks are whole.
  address checksums;
  std::uint32_t checksums_per_record;
  address keys;

  std::uint64_t items() const { return std::uint64_t{record_count} * chunks; }

  template <class Machine>
  TOWPATH_KERNEL void run(std::uint64_t item) const {
    const auto number = item / chunks;
    const auto chunk = first_chunk + static_cast<std::uint32_t>(item % chunks);
    const auto group = group_of<Machine>(chunk);
    const auto record = load<Machine, record_entry>(records, number);
    const auto tile_number = (chunk - group.first_chunk) / group.chunks_per_tile;
    const auto begin = (chunk - group.first_chunk) % group.chunks_per_tile * chunk_bytes;
    const address tile =
        group.data + record.page * group.page_stride + tile_number * group.tile_stride;
    const auto position = group.packed_offset + std::uint64_t{tile_number} * group.tile_bytes;
    const auto side = [&](std::uint32_t offset, bool packed) {
      return packed ? packed_address<Machine>(record, position + offset)
                    : group.address_of(tile, offset);
    };
    if (checksums == 0)
      return Machine::each_lane([&](std::uint32_t lane) {
        for (auto at = begin + lane * unit; at < begin + chunk_bytes && at < group.tile_bytes;
             at += warp_lanes * unit)
          move_unit<Machine>(side(at, pack), side(at, !pack), unit);
      });

    const auto* secret = Machine::template at<hash_keys>(keys);
    const auto sums = Machine::sum_of_lanes([&](std::uint32_t lane) {
      const std::uint32_t indices[] = {lane, lane + warp_lanes};
      // Both loads first, so that they cross the bus together.
      const two_words data[] = {load<Machine, two_words>(side(begin + 16 * indices[0], !pack)),
                                load<Machine, two_words>(side(begin + 16 * indices[1], !pack))};
      hash_sums part{};
      TOWPATH_UNROLL
      for (int half = 0; half < 2; ++half) {
        store<Machine>(side(begin + 16 * indices[half], pack), 0, data[half]);
        part.add(indices[half], data[half], secret->stripes[indices[half]]);
      }
      return part;
    });
    if (Machine::leads())
      Machine::add(checksums +
                       8 * (number * checksums_per_record + group.first_checksum + tile_number),
                   sums.checksum(*secret, position + begin));
  }

  template <class Machine>
  TOWPATH_KERNEL tile_entry group_of(std::uint32_t chunk) const {
    const auto* table = Machine::template at<tile_entry>(groups);
    std::uint32_t low = 0;
    for (auto high = group_count; high - low > 1;) {
      const auto middle = (low + high) / 2;
      (table[middle].first_chunk <= chunk ? low : high) = middle;
    }
    return table[low];
  }

  template <class Machine>
  TOWPATH_KERNEL address packed_address(const record_entry& record, std::uint64_t position) const {
    for (auto index = record.first_span;; ++index) {
      const auto span = load<Machine, span_entry>(spans, index);
      if (position < span.size)
        return span.data + position;
      position -= span.size;
    }
  }
};

} // namespace towpath::gpu
