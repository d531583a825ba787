#pragma once

#include <towpath/core/flat_table.hpp>
#include <towpath/kv/protocol.hpp>
#include <towpath/messages/cache_stats.hpp>

#include <map>

namespace towpath::kv {

/// What a node knows of one key of a request.
struct key_fate {
  bool is_held = false;
  /// For a key that nobody holds.
  miss_reason loss{};
};

/// A reason for each of the keys from the first missing one on. A block that is there, but behind a
/// gap, has the gap's reason. So has an unknown one before a known one, which was stored with it.
std::vector<miss_reason> explain_misses(std::span<const key_fate> fates);

/// Counts the blocks that the node's clients ask for, and those that they miss, by model and
/// tenant.
///
/// A lookup and the load that follows it count once. They often come from two processes, so a
/// lookup marks its keys, and a load of marked keys takes the marks.
class lookup_ledger {
public:
  /// Whether this request has looked these keys up before, as one does while it waits in a queue.
  bool is_repeat(std::string_view request_id, std::span<const block_key> keys);

  /// For a lookup that has found the first `found` keys.
  void mark(std::span<const block_key> keys, std::size_t found, bool repeat, time_point now);

  /// For a load. If it follows a lookup, how many leading keys that has found.
  std::optional<std::size_t> take_marks(std::span<const block_key> keys, time_point now);

  /// A key is being stored, so a later load is no longer the one that its lookup was for.
  void unmark_miss(const block_key& key);

  /// With `asked` zero, the misses are of blocks that have been counted as found.
  void add(const block_space& space, std::size_t asked, std::span<const miss_reason> misses,
           time_point now);

  const lookup_counts& total() const { return total_; }
  std::vector<usage_stats> usage() const;

private:
  struct mark_slot {
    std::uint32_t check;
    /// In seconds.
    std::uint16_t time;
    std::uint8_t lookups;
    bool was_found;
  };

  struct row {
    lookup_counts counts;
    time_point used;
  };

  mark_slot* find_mark(const block_key& key);
  lookup_counts& counts_of(const block_space& space, time_point now);

  flat_table<mark_slot> marks_;
  time_point marks_until_;
  std::vector<std::uint64_t> recent_requests_;
  lookup_counts total_;
  std::map<std::tuple<std::string, std::string>, row, std::less<>> rows_;
  lookup_counts others_;
  time_point tidy_at_;
};

} // namespace towpath::kv
