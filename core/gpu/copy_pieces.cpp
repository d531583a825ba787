#include <towpath/core/gpu/copy_pieces.hpp>

#include <algorithm>

namespace towpath::gpu {
namespace {

// Nothing overlaps the first piece, so a copy has several. Each costs some calls of the driver.
constexpr std::uint64_t wanted_pieces = 8;
constexpr std::uint64_t min_piece_bytes = 4 * mib;
constexpr std::uint64_t max_piece_bytes = 16 * mib;

// With copies of this size, the gaps between them hardly count.
constexpr std::uint64_t wanted_copy_bytes = 512 * kib;

// The copy engine is slow with narrower rows, and wider ones are large enough by themselves.
constexpr std::uint64_t min_row_bytes = kib;
constexpr std::uint64_t max_row_bytes = mib;

/// How many records in a row are evenly spaced, on average. One copy can take a stage of them all.
std::uint64_t records_per_copy(const tile_tables& tables) {
  std::uint64_t runs = 1;
  for (std::uint32_t at = 2; at < tables.record_count(); ++at) {
    const auto pitch = tables.start_of(at) - tables.start_of(at - 1);
    if (pitch > row_copy::max_pitch || pitch != tables.start_of(at - 1) - tables.start_of(at - 2))
      ++runs;
  }
  return tables.record_count() / runs;
}

/// Gathers runs of bytes into as few copies as their order allows.
class copy_list {
public:
  explicit copy_list(const pinned_segments& segments) : segments_(segments) {}

  void add(address to, address from, std::uint64_t size) {
    while (size != 0) {
      const auto part = std::min(size, left_in_segment(to));
      if (copies.empty() || !extend(copies.back(), to, from, part))
        copies.push_back({to, from, part, 1, part, part});
      to += part;
      from += part;
      size -= part;
    }
  }

  std::vector<row_copy> copies;

private:
  std::uint64_t left_in_segment(address where) const {
    return segments_.bytes_each - (where - address_of(segments_.start)) % segments_.bytes_each;
  }

  bool extend(row_copy& last, address to, address from, std::uint64_t size) const {
    if (to < last.to || from < last.from || to + size - last.to > left_in_segment(last.to))
      return false;
    const auto to_step = to - last.to;
    const auto from_step = from - last.from;
    if (last.rows == 1 && to_step == last.width && from_step == last.width) {
      last.width += size;
      return true;
    }
    if (size != last.width || size < min_row_bytes || size > max_row_bytes)
      return false;
    if (last.rows == 1) {
      if (std::min(to_step, from_step) < size || std::max(to_step, from_step) > row_copy::max_pitch)
        return false;
      last.to_pitch = to_step;
      last.from_pitch = from_step;
    } else if (to_step != last.rows * last.to_pitch || from_step != last.rows * last.from_pitch) {
      return false;
    }
    ++last.rows;
    return true;
  }

  pinned_segments segments_;
};

struct byte_run {
  address to;
  address from;
  std::uint64_t size;
  /// How many runs of its record come before it.
  std::size_t number;
};

/// What is contiguous in each record, in the order of the scratch.
std::vector<byte_run> runs_of(const tile_tables& tables, const copy_piece& piece, address from) {
  std::vector<byte_run> runs;
  for (const auto& record : std::span{tables.records}.subspan(piece.first_record, piece.records)) {
    const auto first = runs.size();
    const auto* span = &tables.spans[record.first_span];
    for (auto group = piece.first_group; group < piece.end_group; ++group) {
      auto at = tables.groups[group].packed_offset;
      const auto end = at + tables.bytes_before(group + 1) - tables.bytes_before(group);
      while (at < end) {
        while (span->end <= at)
          ++span;
        const auto size = std::min(end, span->end) - at;
        if (runs.size() > first && runs.back().to + runs.back().size == span->origin + at)
          runs.back().size += size;
        else
          runs.push_back({span->origin + at, from, size, runs.size() - first});
        at += size;
        from += size;
      }
    }
  }
  return runs;
}

std::vector<row_copy> gather(const std::vector<byte_run>& runs, const pinned_segments& segments) {
  copy_list list{segments};
  for (const auto& each : runs)
    list.add(each.to, each.from, each.size);
  return std::move(list.copies);
}

} // namespace

std::vector<copy_piece> cut_into_pieces(const tile_tables& tables,
                                        std::span<const std::uint32_t> stage_ends,
                                        bool crosses_bus) {
  const std::array all_at_once{tables.group_count()};
  const auto ends = stage_ends.empty() ? all_at_once : stage_ends;
  const std::uint64_t records = tables.record_count();
  const auto piece_bytes = std::clamp(records * tables.bytes_before(ends.back()) / wanted_pieces,
                                      min_piece_bytes, max_piece_bytes);
  const auto together = crosses_bus ? records_per_copy(tables) : 0;
  std::vector<copy_piece> pieces;
  for (std::size_t first = 0, end = 1; first < ends.size(); first = end++) {
    const auto first_group = first == 0 ? 0 : ends[first - 1];
    const auto bytes = [&] {
      return tables.bytes_before(ends[end - 1]) - tables.bytes_before(first_group);
    };
    // Stages go together where one alone makes small copies. They are never more than have gone
    // before, so the first comes as soon as it can, and none takes more than twice as long.
    while (crosses_bus && end < std::min(2 * first, ends.size()) &&
           bytes() * together < wanted_copy_bytes)
      ++end;
    const auto fitting = crosses_bus && bytes() != 0 ? piece_bytes / bytes() : records;
    const auto count = divide_up(records, std::max<std::uint64_t>(fitting, 1));
    for (std::uint64_t index = 0; index < count; ++index) {
      const auto begin = static_cast<std::uint32_t>(records * index / count);
      const auto next = static_cast<std::uint32_t>(records * (index + 1) / count);
      pieces.push_back({first_group, ends[end - 1], begin, next - begin, bytes(),
                        next == records ? end : first});
    }
  }
  return pieces;
}

std::vector<row_copy> copies_to_records(const tile_tables& tables, const copy_piece& piece,
                                        address scratch, const pinned_segments& segments) {
  if (piece.bytes() < min_copy_bytes)
    return {};
  auto runs = runs_of(tables, piece, scratch);
  auto copies = gather(runs, segments);
  // A rank's heads are evenly spaced within a record, and also from one record to the next.
  if (copies.size() > 1 && runs.size() > piece.records) {
    std::ranges::stable_sort(runs, {}, &byte_run::number);
    if (auto across = gather(runs, segments); across.size() < copies.size())
      copies = std::move(across);
  }
  if (piece.bytes() < copies.size() * min_copy_bytes)
    copies.clear();
  return copies;
}

} // namespace towpath::gpu
