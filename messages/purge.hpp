#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace towpath {

/// Which blocks a purge takes: those that match all that is set.
struct purge_filter {
  /// NAME for all revisions, or NAME@REVISION.
  std::optional<std::string> model;
  std::optional<std::string> tenant;

  bool operator==(const purge_filter&) const = default;
};

struct purged_tier {
  std::string name;
  std::uint64_t blocks = 0;
};

using purge_counts = std::vector<purged_tier>;

} // namespace towpath
