#pragma once

#include <compare>
#include <cstdint>
#include <string>

namespace towpath::kv {

/// Whose blocks these are, and their size.
struct block_space {
  std::string model;
  std::string revision;
  std::string tenant;
  std::uint64_t block_bytes = 0;
  /// How many parts of a block have a checksum of their own.
  std::uint32_t cells = 0;

  auto operator<=>(const block_space&) const = default;
};

} // namespace towpath::kv
