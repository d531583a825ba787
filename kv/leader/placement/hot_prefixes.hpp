#pragma once

#include <towpath/kv/leader/placement/handovers.hpp>

namespace towpath::kv {

/// Gives copies to a prefix that many chains continue, or that several nodes keep using, so that
/// no one node's loss takes all of those chains with it. The copies go when the prefix cools.
///
/// A conversation's own history is used often too, but each turn leaves the cache at a later block.
/// Only at the end of a shared prefix do requests keep branching off, so that is what it counts.
/// The node that a request comes to tells the holders, and each of those copies its own stretch.
class hot_prefixes {
public:
  /// Unused for this long, a prefix has cooled.
  static constexpr duration cooling_time = std::chrono::minutes{5};

  hot_prefixes(tier_stack& tiers, neighbours& members, handovers& offers)
      : tiers_(tiers), members_(members), offers_(offers) {}

  /// For a request of the node's own clients.
  void on_located(std::span<const block_key> keys, const locate_reply& answer, time_point now);

  /// `from` is zero for the node itself.
  void on_branch(channel_id from, const peers::branch& seen, time_point now);
  void on_member_lost(channel_id link);

  void advance(time_point now);
  time_point next_wakeup() const { return prefixes_.empty() ? never : check_at_; }

private:
  struct junction {
    std::uint64_t id = 0;
    /// The last two chains that went on from it, and the last node whose request ended there.
    std::array<std::uint64_t, 2> chains{};
    channel_id node{};
    std::uint32_t heat = 0;
    time_point warmed_at;
  };

  struct copy {
    time_point offered_at = time_point::min();
    /// Those that the member did not have before.
    std::vector<block_key> keys;
  };

  struct prefix {
    std::uint64_t bytes = 0;
    std::map<channel_id, copy> copies;
  };

  std::uint32_t warm(channel_id from, const peers::branch& seen, time_point now);
  neighbour* first_choice(std::uint64_t junction_tag);
  void copy_to(neighbour& to, const peers::branch& seen, time_point now);

  tier_stack& tiers_;
  neighbours& members_;
  handovers& offers_;
  std::vector<junction> junctions_;
  /// The branches that it has told of, since a lookup, its load and its store all show the same.
  std::vector<std::uint64_t> told_;
  /// By the last key of the node's stretch.
  std::map<block_key, prefix> prefixes_;
  std::uint64_t copied_bytes_ = 0;
  time_point check_at_;
};

} // namespace towpath::kv
