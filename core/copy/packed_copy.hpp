#pragma once

#include <towpath/core/copy/copy_plan.hpp>

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace towpath {

/// One tensor's share of a record: `tiles` matrices, which lie one after another when packed.
/// Strides are in bytes.
struct tile_group {
  /// The first element of page 0.
  std::byte* data = nullptr;
  std::int64_t page_stride = 0;
  std::uint32_t tiles = 0;
  std::int64_t tile_stride = 0;
  std::uint32_t rows = 0;
  std::int64_t row_stride = 0;
  std::uint32_t columns = 0;
  std::int64_t column_stride = 0;
  std::uint32_t element_bytes = 0;
  std::uint64_t packed_offset = 0;
  /// Tile `t` adds to checksum `first_checksum + t` of its record.
  std::uint32_t first_checksum = 0;

  std::uint64_t tile_bytes() const { return std::uint64_t{rows} * columns * element_bytes; }
};

/// How a caller's strided tensors make up packed records. Every record has the same layout, and
/// takes its bytes from one page of each tensor.
struct packed_layout {
  /// In order of `packed_offset`. They need not cover the whole record.
  std::vector<tile_group> groups;
  std::uint64_t record_bytes = 0;
  std::uint32_t checksums = 0;
};

/// Where some records lie in packed memory. A record may be in several spans.
struct packed_records {
  std::vector<std::span<std::byte>> spans;
  /// For each record, the index of its first span.
  std::vector<std::uint32_t> first_span;
};

enum class copy_direction { pack, unpack };

/// Moves record `i` to or from page `pages[i]`, and checksums the bytes in the same pass. The
/// checksums depend on the packed bytes and their positions alone.
///
/// Returns `layout.checksums` values a record, or nothing if `stopped` cut the copy short.
std::optional<std::vector<std::uint64_t>>
packed_copy(copy_direction direction, const packed_layout& layout,
            std::span<const std::int64_t> pages, const packed_records& records,
            const copy_kernels& kernels, const std::function<bool()>& stopped,
            const copy_options& options = {});

/// The checksums alone, from the packed bytes.
std::vector<std::uint64_t> packed_checksums(const packed_layout& layout,
                                            const packed_records& records,
                                            const copy_kernels& kernels);

} // namespace towpath
