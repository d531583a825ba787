#pragma once

#include <towpath/core/gpu/chunk_hash.hpp>

namespace towpath::gpu {

/// A `tile_group`, in items. Strides are in bytes.
struct tile_entry {
  address data;
  std::int64_t page_stride;
  std::int64_t tile_stride;
  std::int64_t row_stride;
  std::int64_t run_stride;
  std::uint64_t packed_offset;
  /// Where it would lie if the groups had no gaps between them.
  std::uint64_t dense_offset;
  std::uint32_t tile_bytes;
  std::uint32_t row_bytes;
  /// A whole row, or one element if the row has gaps.
  std::uint32_t run_bytes;
  std::uint32_t first_checksum;
  /// Of a record's items, which are counted through all its groups.
  std::uint32_t first_item;
  std::uint32_t items_per_tile;

  TOWPATH_KERNEL address address_of(address tile, std::uint32_t offset) const {
    const auto row = tile + offset / row_bytes * row_stride;
    const auto in_row = offset % row_bytes;
    return run_bytes == row_bytes ? row + in_row
                                  : row + in_row / run_bytes * run_stride + in_row % run_bytes;
  }
};

/// A record's bytes from the end of the span before up to `end`. Each is at `origin + position`.
struct span_entry {
  address origin;
  std::uint64_t end;
};

struct record_entry {
  std::int64_t page;
  std::uint32_t first_span;
  std::uint32_t spans;
};

/// Moves some groups of some records between pages and packed memory. An item is up to four chunks
/// of one tile, and eight lanes take a chunk.
struct tile_job {
  static constexpr const char* kernel = "move_tiles";
  /// So it holds 12 of a GPU's multiprocessors at most, as vLLM's kernel for small loads does.
  static constexpr std::uint32_t max_blocks = 12;
  static constexpr std::uint32_t block_warps = 16;
  static constexpr std::uint32_t max_warps = max_blocks * block_warps;
  static constexpr std::uint32_t chunk_bytes = 1024;
  static constexpr std::uint32_t chunk_lanes = 8;
  static constexpr std::uint32_t item_bytes = warp_lanes / chunk_lanes * chunk_bytes;

  /// Arrays of the entries above.
  address groups;
  address records;
  address spans;
  std::uint32_t group_count;
  std::uint32_t first_record;
  std::uint32_t record_count;
  std::uint32_t first_item;
  std::uint32_t items_per_record;
  std::uint32_t unit;
  bool pack;
  /// If not zero, the records lie this far apart at `dense_origin`, without gaps, and not in spans.
  std::uint64_t dense_stride;
  address dense_origin;
  /// If set, the unit is 16 and all chunks are whole.
  address checksums;
  std::uint32_t checksums_per_record;
  address keys;

  std::uint64_t items() const { return std::uint64_t{record_count} * items_per_record; }

  /// Both sides of one tile. A lane's copy of it must be asked for rising offsets.
  template <class Machine>
  struct tile_sides {
    tile_entry group;
    address tile;
    /// Of the tile in its record.
    std::uint64_t position;
    span_entry span;
    address span_address;

    TOWPATH_KERNEL address at(std::uint32_t offset, bool packed) {
      if (!packed)
        return group.address_of(tile, offset);
      while (position + offset >= span.end)
        span = load<Machine, span_entry>(span_address += sizeof(span_entry));
      return span.origin + position + offset;
    }
  };

  template <class Machine>
  TOWPATH_KERNEL void run(std::uint64_t item) const {
    const auto number = item / items_per_record;
    const auto in_record = first_item + static_cast<std::uint32_t>(item % items_per_record);
    const auto group = group_of<Machine>(in_record);
    const auto record = load<Machine, record_entry>(records, first_record + number);
    const auto tile_number = (in_record - group.first_item) / group.items_per_tile;
    const auto begin = (in_record - group.first_item) % group.items_per_tile * item_bytes;
    tile_sides<Machine> sides{
        group, group.data + record.page * group.page_stride + tile_number * group.tile_stride,
        group.packed_offset + std::uint64_t{tile_number} * group.tile_bytes};
    if (dense_stride != 0) {
      sides.span = {dense_origin + number * dense_stride + group.dense_offset - group.packed_offset,
                    UINT64_MAX};
    } else {
      sides.span_address = span_of<Machine>(record, sides.position + begin);
      sides.span = load<Machine, span_entry>(sides.span_address);
    }
    if (unit != sizeof(two_words))
      return move_units(sides, begin);
    move_chunks(sides, begin,
                checksums + 8 * ((first_record + number) * checksums_per_record +
                                 group.first_checksum + tile_number));
  }

  template <class Machine>
  TOWPATH_KERNEL void move_units(const tile_sides<Machine>& sides, std::uint32_t begin) const {
    Machine::each_lane([&](std::uint32_t lane) {
      auto mine = sides;
      for (auto at = begin + lane * unit; at < begin + item_bytes && at < mine.group.tile_bytes;
           at += warp_lanes * unit)
        move_unit<Machine>(mine.at(at, pack), mine.at(at, !pack), unit);
    });
  }

  template <class Machine>
  TOWPATH_KERNEL void move_chunks(const tile_sides<Machine>& sides, std::uint32_t begin,
                                  address checksum) const {
    constexpr std::uint32_t step_bytes = chunk_lanes * sizeof(two_words);
    constexpr std::uint32_t steps = chunk_bytes / step_bytes;
    const auto* secret = Machine::template at<hash_keys>(keys);
    const auto end = sides.group.tile_bytes;
    const auto chunk_of = [begin](std::uint32_t lane) {
      return begin + lane / chunk_lanes * chunk_bytes;
    };
    typename Machine::template per_lane<std::uint64_t> first;
    typename Machine::template per_lane<std::uint64_t> second;
    Machine::each_lane([&](std::uint32_t lane) {
      auto mine = sides;
      const auto start = chunk_of(lane) + lane % chunk_lanes * 16;
      // All loads come first. Few warps run, so each must have many bytes on the way.
      two_words data[steps]{};
      TOWPATH_UNROLL
      for (std::uint32_t step = 0; step < steps; ++step)
        if (const auto at = start + step * step_bytes; at < end)
          data[step] = load<Machine, two_words>(mine.at(at, !pack));
      hash_pair sums{};
      TOWPATH_UNROLL
      for (std::uint32_t step = 0; step < steps; ++step)
        if (const auto at = start + step * step_bytes; at < end) {
          store<Machine>(mine.at(at, pack), 0, data[step]);
          sums.add(data[step], secret->stripes[step * chunk_lanes + lane % chunk_lanes]);
        }
      first[lane] = sums.first;
      second[lane] = sums.second;
    });
    if (checksums == 0)
      return;

    // Lanes that are four apart have shared a pair, and four neighbours have a chunk's four pairs.
    Machine::add_across(first, 4);
    Machine::add_across(second, 4);
    Machine::each_lane([&](std::uint32_t lane) {
      first[lane] = hash_pair{first[lane], second[lane]}.fold(*secret, lane % 4);
    });
    Machine::add_across(first, 1);
    Machine::add_across(first, 2);
    Machine::each_lane([&](std::uint32_t lane) {
      if (lane % chunk_lanes == 0 && chunk_of(lane) < end)
        Machine::add(checksum,
                     hash_pair::checksum(*secret, first[lane], sides.position + chunk_of(lane)));
    });
  }

  template <class Machine>
  TOWPATH_KERNEL tile_entry group_of(std::uint32_t item) const {
    const auto* table = Machine::template at<tile_entry>(groups);
    std::uint32_t low = 0;
    for (auto high = group_count; high - low > 1;)
      if (const auto middle = (low + high) / 2; table[middle].first_item <= item)
        low = middle;
      else
        high = middle;
    return table[low];
  }

  /// The address of the entry of the span that has this position.
  template <class Machine>
  TOWPATH_KERNEL address span_of(const record_entry& record, std::uint64_t position) const {
    auto low = record.first_span;
    for (auto high = low + record.spans; high - low > 1;)
      if (const auto middle = (low + high) / 2;
          load<Machine, span_entry>(spans, middle - 1).end <= position)
        low = middle;
      else
        high = middle;
    return spans + low * sizeof(span_entry);
  }
};

template <>
inline constexpr std::uint32_t warps_per_block<tile_job> = tile_job::block_warps;

} // namespace towpath::gpu
