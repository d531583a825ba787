#pragma once

#include <towpath/kv/tiers/storage_order.hpp>

// The names and the bytes of S3 objects. docs/formats.md describes them.
namespace towpath::kv::s3 {

/// Follows the user's prefix, and is the format's version.
inline constexpr std::string_view format_folder = "towpath-1/";

/// All that a listing has to tell of a block.
struct object_name {
  std::uint64_t space_digest = 0;
  block_key key;
  block_key parent;
  wall_time written_at;

  /// Without the prefix and `format_folder`.
  std::string to_string() const;
  static std::optional<object_name> parse(std::string_view text);

  auto operator<=>(const object_name&) const = default;
};

std::uint64_t digest_of(const block_space& space);

/// What precedes a block's bytes.
struct object_header {
  block_key key;
  std::uint64_t data_checksum = 0;
  block_space space;
  std::vector<std::uint64_t> cell_checksums;
};

std::size_t header_bytes(const block_space& space);
std::size_t max_header_bytes();

byte_buffer encode_header(const object_header& header);

/// The header at the start of `bytes`, if a sound one is there.
std::optional<object_header> decode_header(std::span<const std::byte> bytes);

} // namespace towpath::kv::s3
