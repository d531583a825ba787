#pragma once

#include <towpath/kv/directory/directory.hpp>
#include <towpath/kv/leader/figures/lookup_ledger.hpp>
#include <towpath/kv/leader/tier_stack.hpp>

namespace towpath::kv {

/// Turns the lookups and loads of the node's clients into its figures: the hit rate, the reasons
/// for the misses, and the hit rates of other capacities.
class hit_figures {
public:
  /// How a request counts, which is settled as it arrives.
  struct entry {
    bool is_lookup = false;
    bool is_repeat = false;
    /// For a load that follows a lookup: the blocks that that has counted as found.
    std::optional<std::size_t> promised;
  };

  hit_figures(tier_stack& tiers, directory& holders) : tiers_(tiers), directory_(holders) {}

  /// These come before the policy hears of the request. They need keys.
  entry begin_lookup(const block_space& space, std::span<const block_key> keys,
                     std::string_view request_id);
  entry begin_load(const block_space& space, std::span<const block_key> keys, time_point now);

  /// For a request that the node has answered from its own tiers. Returns how many blocks now count
  /// as found.
  std::size_t end(const entry& begun, const block_space& space, std::span<const block_key> keys,
                  std::size_t found, time_point now);

  /// For one that the directory has answered.
  void end(const entry& begun, const locate_request& wanted, const locate_reply& answer,
           std::span<const miss_reason> losses, time_point now);

  /// Another member's client has asked for these keys.
  void on_shared(std::span<const block_key> keys);

  void on_changes(std::span<const key_change> changes);
  void on_shortfall(const shortfall_notice& report, time_point now);

  /// The largest tier, which has all that the others have.
  struct capacity {
    std::uint64_t bytes = 0;
    bool is_shared = false;
  };
  capacity own_capacity() const;

  /// What the members whose lookups it hears of add to that.
  void set_members_capacity(std::uint64_t bytes) { members_bytes_ = bytes; }

  const lookup_counts& total() const { return ledger_.total(); }
  void add_stats(cache_stats& totals) const;

private:
  std::size_t largest_tier() const;
  void sample(std::span<const block_key> keys, bool is_own);
  std::size_t count(const entry& begun, const block_space& space, std::span<const block_key> keys,
                    std::size_t found, const std::function<key_fate(std::size_t)>& fate_of,
                    time_point now);

  tier_stack& tiers_;
  directory& directory_;
  lookup_ledger ledger_;
  std::uint64_t members_bytes_ = 0;
  /// What a block takes, for as long as the node has none to tell by.
  std::uint64_t asked_footprint_ = 0;
};

} // namespace towpath::kv
