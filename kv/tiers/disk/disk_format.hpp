#pragma once

#include <towpath/core/os/mapping.hpp>
#include <towpath/kv/tiers/storage_order.hpp>

// The bytes of a pool file. docs/formats.md describes them.
namespace towpath::kv::disk {

inline constexpr std::uint32_t format_version = 1;

/// Each group of pages has a map, with a bit for each of them that holds headers.
inline constexpr std::uint64_t pages_per_group = 8 * page_size;

/// Page 0 is the label, so the first group's map is its second page, and any other's its first.
constexpr std::uint64_t map_page_of(std::uint64_t page) {
  return std::max<std::uint64_t>(page / pages_per_group * pages_per_group, 1);
}

inline constexpr std::uint64_t max_file_bytes = std::uint64_t{16} << 30U;
inline constexpr std::size_t header_alignment = 8;

struct alignas(page_size) page_image {
  std::array<std::byte, page_size> bytes{};
};

page_image make_label();

/// The version that a label states, or nothing if it is no label.
std::optional<std::uint32_t> version_in(std::span<const std::byte> label);

struct block_header {
  /// Of two headers that claim one page, the higher is right.
  std::uint64_t sequence = 0;
  block_key key;
  block_key parent;
  wall_time written_at;
  std::uint64_t data_checksum = 0;
  block_space space;
  std::vector<std::uint64_t> cell_checksums;
  std::vector<page_run> runs;
};

/// A header must fit one page.
std::size_t header_bytes(const block_space& space, std::size_t runs);

/// `position` is where in the file it will lie.
byte_buffer encode_header(const block_header& header, std::uint64_t position);

/// The header at the start of `bytes`, if a sound one is there.
std::optional<block_header> decode_header(std::span<const std::byte> bytes, std::uint64_t position);

} // namespace towpath::kv::disk
