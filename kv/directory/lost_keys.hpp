#pragma once

#include <towpath/core/flat_table.hpp>
#include <towpath/messages/miss_reason.hpp>

namespace towpath::kv {

/// Why each of the last few million keys was lost, in four bytes a key. It keeps only a part of
/// each tag, so about one unknown key in 100,000 gets another's reason.
class lost_keys {
public:
  void prefetch(std::uint64_t tag) const {
    if (buckets_.size() != 0)
      __builtin_prefetch(&buckets_[position_of(tag)]);
  }

  /// It ignores `never_seen`.
  void add(std::uint64_t tag, miss_reason why);

  /// `never_seen` if it does not know.
  miss_reason find(std::uint64_t tag) const;

private:
  /// One cache line, with the newest entry first. An entry is the tag's bits above those of the
  /// smallest table's positions, and then the reason.
  using bucket = std::array<std::uint32_t, 16>;

  std::size_t position_of(std::uint64_t tag) const {
    return tag & ((tag & (base_ - 1)) < split_ ? 2 * base_ - 1 : base_ - 1);
  }

  void split_one();

  flat_table<bucket> buckets_;
  /// While the table doubles, the first `split_` of its `base_` buckets have been split in two.
  std::size_t base_ = 0;
  std::size_t split_ = 0;
  std::size_t added_ = 0;
};

} // namespace towpath::kv
