#pragma once

#include <towpath/core/ids.hpp>

#include <cstdint>
#include <vector>

namespace towpath {

/// Adjacent bytes in one region, which is a segment of an arena.
struct extent {
  std::uint32_t region = 0;
  std::uint32_t offset = 0;
  std::uint32_t size = 0;
};

/// One record's place. The owner advances the counter `guard` before it reuses the bytes, so a
/// reader that still finds `generation` there after its copy has copied this record.
struct location {
  std::uint64_t generation = 0;
  std::uint32_t guard = 0;
  /// How many of the list's extents are this record's.
  std::uint32_t extents = 0;
};

/// Records in one peer's arena.
struct location_list {
  incarnation owner{};
  std::vector<location> locations;
  /// Those of the first location, then those of the second, and so on.
  std::vector<extent> extents;
};

} // namespace towpath
