#pragma once

#include <towpath/core/gpu/paged_copy.hpp>
#include <towpath/core/gpu/tile_tables.hpp>
#include <towpath/core/units.hpp>

// How a paged copy is cut up, so that the copy engine gets few and large copies.
namespace towpath::gpu {

/// The bus moves about this much in the 2 to 3 microseconds that queueing a copy takes.
inline constexpr std::uint64_t min_copy_bytes = 128 * kib;

/// Some groups of some records, which are one launch.
struct copy_piece {
  std::uint32_t first_group = 0;
  std::uint32_t end_group = 0;
  std::uint32_t first_record = 0;
  std::uint32_t records = 0;
  /// What these groups have of one record.
  std::uint64_t record_bytes = 0;
  /// How many stages are complete once this piece and all before it are.
  std::size_t stages_done = 0;

  std::uint64_t bytes() const { return records * record_bytes; }
};

/// The pieces, in order. Records that cross no bus are one piece a stage.
std::vector<copy_piece> cut_into_pieces(const tile_tables& tables,
                                        std::span<const std::uint32_t> stage_ends,
                                        bool crosses_bus);

/// The copies from `scratch`, where the piece lies without gaps, to its records. There are none if
/// they would be so small that the kernel had better cross the bus itself.
std::vector<row_copy> copies_to_records(const tile_tables& tables, const copy_piece& piece,
                                        address scratch, const pinned_segments& segments);

} // namespace towpath::gpu
