#pragma once

#include <cstdint>
#include <vector>

namespace towpath {

enum class transfer_direction { read, write };

/// What a transfer between local tensors and a peer's arena has done.
struct transfer_report {
  /// The checksums of the bytes that were moved, the same number for each record.
  std::vector<std::uint64_t> checksums;
  /// How many leading records still had their generation afterwards.
  std::size_t current = 0;
};

} // namespace towpath
