#pragma once

#include <towpath/kv/leader/flush_queue.hpp>
#include <towpath/messages/missed_purges.hpp>

namespace towpath::kv {

/// Removes a model's or a tenant's blocks from every tier, and remembers the last few purges for
/// the stores and handovers that were under way.
///
/// A purge first marks its blocks as doomed, which takes no time, and then sweeps them out in
/// slices. Meanwhile each call removes the doomed blocks that it names.
class purges {
public:
  using callback = std::function<void(result<purge_counts>)>;

  purges(const leader_config& config, tier_stack& tiers, flush_queue& flushes)
      : config_(config), tiers_(tiers), flushes_(flushes) {}

  /// Hides the blocks now, and calls `done` once every tier has erased them or failed to.
  void begin(const purge_filter& filter, callback done, time_point now);

  /// Applies the purges that the node has missed.
  void catch_up(const missed_purges& missed, time_point now);

  /// Runs before each call, so that no call finds a doomed block.
  void check(std::span<const block_key> keys);

  /// Does one slice, if any is left.
  void sweep();
  bool is_sweeping() const { return is_sweeping_; }

  /// How many have begun. A store's later rounds say what this was at its first.
  std::uint64_t count() const { return count_; }

  /// Whether a purge has hit this store since its first round, or is sweeping its namespace.
  bool has_hit(const allocate_request& wanted) const;

  /// The time of the latest recent purge of this namespace. A member that offers an older block may
  /// have yet to hear of it.
  time_point last_purge_of(const block_space& space) const;

private:
  struct waiting_purge {
    purge_filter filter;
    purge_counts counts;
    callback done;
  };

  struct dated_purge {
    purge_filter filter;
    /// By the steady clock, so that no jump of the wall clock can move it.
    time_point made;
    time_point applied;
  };

  purge_counts doom(std::span<const purge_record> records, time_point now);
  void remove(std::size_t tier, block_id block);
  bool sweep_slice();
  void end_sweep();

  const leader_config& config_;
  tier_stack& tiers_;
  flush_queue& flushes_;
  /// The newest comes first in both. The second has the missed ones too.
  std::deque<purge_filter> recent_;
  std::deque<dated_purge> applied_;
  std::uint64_t count_ = 0;
  std::vector<waiting_purge> sweeping_;
  /// What the sweep has taken from each tier, if it is for missed purges.
  purge_counts missed_;
  bool is_sweeping_ = false;
};

} // namespace towpath::kv
