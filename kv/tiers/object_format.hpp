#pragma once

#include <towpath/core/time.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/kv/block_space.hpp>
#include <towpath/kv/kv_keys.hpp>

// The names and the bytes of an `object_medium`'s objects. docs/formats.md describes them.
namespace towpath::kv {

/// All that a listing has to tell of a block.
struct object_name {
  std::uint64_t space_digest = 0;
  block_key key;
  block_key parent;
  wall_time written_at;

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

std::size_t object_header_bytes(const block_space& space);
std::size_t max_object_header_bytes();

byte_buffer encode_object_header(const object_header& header);

/// The header at the start of `bytes`, if a sound one is there.
std::optional<object_header> decode_object_header(std::span<const std::byte> bytes);

} // namespace towpath::kv
