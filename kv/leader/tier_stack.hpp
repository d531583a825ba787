#pragma once

#include <towpath/kv/leader/idle_times.hpp>
#include <towpath/kv/leader/leader_config.hpp>
#include <towpath/kv/leader/lone_parts.hpp>
#include <towpath/kv/leader/outbox.hpp>
#include <towpath/kv/leader/sizing/hit_curve.hpp>
#include <towpath/kv/leader/slow_tier.hpp>

namespace towpath::kv {

/// How a search for room in memory ended.
enum class room {
  made,
  /// Leases and reads hold what would have to go, of the tier or of the tenant's quota.
  held,
  /// What would have to go has yet to be written to a slow tier.
  unwritten,
};

/// The memory tier's index over those of the slow tiers: where a block is, what to evict, and what
/// to write behind. Clients reach the memory tier alone, so all blocks pass through it.
class tier_stack {
public:
  tier_stack(const leader_config& config, std::unique_ptr<eviction_policy> policy,
             cache_counters& counters);

  void add(slow_tier_config config, std::unique_ptr<eviction_policy> policy);

  prefix_index& memory() { return memory_; }
  const prefix_index& memory() const { return memory_; }
  const std::string& memory_name() const { return config_.tier_name; }

  /// The fastest comes first.
  std::deque<slow_tier>& slow() { return slow_; }
  const std::deque<slow_tier>& slow() const { return slow_; }

  /// These number the tiers from memory, which is zero.
  std::size_t count() const { return 1 + slow_.size(); }
  prefix_index& index_of(std::size_t tier) { return tier == 0 ? memory_ : slow_[tier - 1].index(); }
  const prefix_index& index_of(std::size_t tier) const {
    return tier == 0 ? memory_ : slow_[tier - 1].index();
  }
  void remove_block(std::size_t tier, block_id block, miss_reason why);

  /// Visits the whole or incomplete blocks among the next `rows` of all tiers, with each one's
  /// tier. A scan starts with a `cursor` of zero. Returns whether it has ended.
  bool scan(std::uint64_t& cursor, std::size_t rows,
            const std::function<void(std::size_t tier, block_id)>& visit) const;

  idle_times& idle() { return idle_; }
  const idle_times& idle() const { return idle_; }
  hit_curve& curve() { return curve_; }
  const hit_curve& curve() const { return curve_; }

  /// Null unless it names a slow tier.
  slow_tier* named(std::string_view name);

  /// Accepts the name of a tier, or an empty one.
  status check_name(const std::string& name) const;

  /// Whether any tier has the whole block.
  bool holds(const block_key& key) const;

  /// The same, but for the blocks that other nodes have written to a shared tier. Those are the
  /// writer's to offer, which may have them in memory too.
  bool offers(const block_key& key) const;
  bool offers(std::size_t tier, block_id block) const;

  /// The fastest tier that has the whole block.
  block_state fastest_place(const block_key& key) const;

  /// Whether this tier has the whole block. An empty name asks for nothing, and is always true.
  bool is_in(const std::string& tier, const block_key& key);

  /// The fastest slow tier that can read the block, or their number. A name rules out the others.
  std::size_t source_of(const block_key& key, std::string_view tier = {}) const;

  /// As a client sees it: a block that a slow tier can read is whole. `block` is memory's, if any.
  block_state state_of(const block_key& key, block_id block) const;

  /// The tier that a lookup reports for the block.
  block_state place_of(const block_key& key, block_id block) const;

  /// Evicts until `bytes` of `space` fit the tier and their tenant's quota. With `spare_unwritten`
  /// it keeps what a slow tier will soon write, or what it will write at all if the caller is
  /// `patient`.
  room make_room(const block_space& space, std::uint64_t bytes, bool spare_unwritten,
                 bool patient = false);

  /// Adds a block to memory for a client to write, held once. There must be room.
  block_id insert(const block_key& key, namespace_id space, wall_time now);

  /// As `insert`, but slow tier `source` fills the block from its own block `own`.
  block_id promote(const block_key& key, std::size_t source, block_id own);
  bool is_filling(block_id block) const;

  void remove(const block_key& key, miss_reason why);

  /// Removes a block that another node has taken over.
  void give_away(block_id block);

  /// Tells the policy of a request, whose blocks are held.
  void use(const block_use& request);

  /// `reason` is a client's number for a `stop_reason`.
  void note_stop(std::span<const block_key> keys, std::uint32_t reason);

  /// A client has stored its part of this block, and left the rest to other ranks.
  void await_other_parts(block_id block, time_point now) { lone_parts_.watch(block, now); }

  /// Lets the block into the tiers that take only reused ones.
  void mark_reused(block_id block);

  /// Queues the request's whole blocks for the slow tiers.
  void write_behind(const block_request& wanted, use_kind kind);

  /// Shows the policies all keys of a load that the cluster serves. Its pins name only this node's
  /// share of them.
  void note_cluster_load(std::span<const block_key> keys);

  /// Counts a block of memory for the tier that it came from.
  void count_hit(block_id block);
  void count_direct_hit(std::size_t source);

  /// Something has happened that may let a waiting store go on.
  void signal_room() { room_signalled_ = true; }
  bool take_room_signal() { return std::exchange(room_signalled_, false); }

  /// The memory tier's next order: the changes since the last, and the blocks to locate.
  tier_order take_order(std::vector<block_id> locate) {
    return {.changes = memory_.take_changes(), .locate = std::move(locate)};
  }

  void pass_time(time_point now);

  /// Sends the slow tiers' next orders. `awaited` says whether a call waits for their writes.
  void send_orders(bool awaited, outbox& out, time_point now);
  time_point next_wakeup() const;

  void keep_journal(std::vector<key_change>* journal);
  void add_stats(cache_stats& totals) const;

private:
  void track(block_id block, bool reused, std::size_t came_from);

  const leader_config& config_;
  cache_counters& counters_;
  prefix_index memory_;
  idle_times idle_{memory_};
  hit_curve curve_{memory_.policy()};
  std::deque<slow_tier> slow_;
  lone_parts lone_parts_{memory_};
  bool room_signalled_ = false;
  /// For a tier that takes only reused blocks: tags of stored keys, and which blocks came again.
  flat_table<std::uint32_t> stored_tags_;
  flat_table<bool> reused_;
  /// For each block of memory, which tier its next hit counts for. Zero is memory.
  flat_table<std::uint8_t> came_from_;
  std::vector<std::uint64_t> hits_per_tier_{0};
  histogram age_at_eviction_;
};

/// A request shows reuse only once: in its first round, and for the rank that has the first cell.
use_kind kind_of_use(const pin_request& wanted);
use_kind kind_of_use(const allocate_request& wanted);

} // namespace towpath::kv
