#pragma once

#include <towpath/messages/purge_record.hpp>

namespace towpath {

/// Purges that a node has yet to apply. Their times are by its own clock.
struct missed_purges {
  /// From its own list, since it may have stopped before it had erased their blocks.
  std::vector<purge_record> repeated;
  /// Those that were made while it was away.
  std::vector<purge_record> fresh;
  /// The members have forgotten their purges until this time, and the node cannot tell whether it
  /// missed any. Tiers that other nodes may share are spared, since those purges covered them.
  std::optional<wall_time> unknown_until;

  bool empty() const { return repeated.empty() && fresh.empty() && !unknown_until; }
};

} // namespace towpath
