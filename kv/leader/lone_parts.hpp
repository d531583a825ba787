#pragma once

#include <towpath/kv/leader/prefix_index.hpp>

#include <deque>

namespace towpath::kv {

/// Warns of blocks that one rank has stored its part of, and that the others never complete. Each
/// rank's store succeeds, so nothing else would show that such an engine can have no hits.
class lone_parts {
public:
  explicit lone_parts(const prefix_index& memory) : memory_(memory) {}

  /// Looks at the block again a little later, unless it is whole.
  void watch(block_id block, time_point now);

  /// For a block that nobody is writing to.
  void report_if_incomplete(block_id block) const;

  void advance(time_point now);
  time_point next_wakeup() const { return watched_.empty() ? never : watched_.front().first; }

private:
  const prefix_index& memory_;
  std::deque<std::pair<time_point, block_key>> watched_;
};

} // namespace towpath::kv
