#pragma once

#include <towpath/core/time.hpp>
#include <towpath/messages/purge.hpp>

namespace towpath {

/// A purge that takes what was written until it was made.
struct purge_record {
  purge_filter filter;
  wall_time made_at = wall_time::max();

  bool operator==(const purge_record&) const = default;
};

} // namespace towpath
