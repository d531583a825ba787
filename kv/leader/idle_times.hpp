#pragma once

#include <towpath/kv/leader/prefix_index.hpp>

namespace towpath::kv {

/// How long each block of memory has gone unused. Unlike a policy's ranks, this means the same on
/// every node.
class idle_times {
public:
  using milliseconds = std::uint32_t;

  explicit idle_times(const prefix_index& memory) : memory_(memory) {}

  void set_time(time_point now) {
    now_ = static_cast<milliseconds>(now.time_since_epoch() / std::chrono::milliseconds{1});
  }

  void set(block_id block, milliseconds idle = 0) {
    if (block >= used_at_.size())
      used_at_.ensure(block + std::size_t{1});
    used_at_[block] = now_ - idle;
  }

  /// It starts again from zero after 49 days, which only makes a block look warm.
  milliseconds of(block_id block) const { return now_ - used_at_[block]; }

  /// Changes when the block is used.
  milliseconds stamp(block_id block) const { return used_at_[block]; }

  /// Of a sample of the blocks.
  milliseconds median() const;

private:
  const prefix_index& memory_;
  milliseconds now_ = 0;
  flat_table<milliseconds> used_at_;
};

} // namespace towpath::kv
