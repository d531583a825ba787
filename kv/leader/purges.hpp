#pragma once

#include <towpath/kv/leader/flush_queue.hpp>
#include <towpath/messages/missed_purges.hpp>

namespace towpath::kv {

/// Removes a model's or a tenant's blocks from every tier, and remembers the last few purges for
/// the stores that were under way.
class purges {
public:
  using callback = std::function<void(result<purge_counts>)>;

  purges(tier_stack& tiers, flush_queue& flushes) : tiers_(tiers), flushes_(flushes) {}

  /// Hides the blocks now, and calls `done` once every tier has erased them or failed to.
  void begin(const purge_filter& filter, callback done);

  /// Applies the purges that the node has missed.
  void catch_up(const missed_purges& missed);

  /// How many have begun. A store's later rounds say what this was at its first.
  std::uint64_t count() const { return count_; }

  /// Whether a purge has hit this store since its first round.
  bool has_hit(const allocate_request& wanted) const;

private:
  purge_counts remove(std::span<const purge_record> records);

  tier_stack& tiers_;
  flush_queue& flushes_;
  /// The newest comes first.
  std::deque<purge_filter> recent_;
  std::uint64_t count_ = 0;
};

} // namespace towpath::kv
