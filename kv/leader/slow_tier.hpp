#pragma once

#include <towpath/kv/leader/prefix_index.hpp>
#include <towpath/kv/leader/tier_health.hpp>
#include <towpath/kv/limits.hpp>
#include <towpath/kv/tiers/storage_order.hpp>

#include <deque>
#include <set>

namespace towpath::kv {

struct slow_tier_config {
  medium_traits traits;
  /// What the operator gave it, and what blocks can take of that now.
  std::uint64_t size = 0;
  std::uint64_t capacity = 0;
  /// An error if the tier could not be listed at the start.
  result<inventory> found;
  /// How long stores may wait for its writes.
  duration max_wait{};
  bool only_reused = false;
  tier_quotas quotas{};
  /// The leader sets these.
  std::function<wall_time()> wall_clock;
  std::size_t slice = blocks_per_slice;
};

/// The blocks of one request, as the slow tiers are told of them.
struct block_chain {
  std::span<const block_key> keys;
  /// None or one.
  std::span<const block_key> parent;
  bool chained = true;
  use_kind kind = use_kind::repeat;
};

/// Blocks that were stored, and that a slow tier never got.
struct lost_blocks {
  std::uint64_t blocks = 0;
  std::uint64_t bytes = 0;
  /// Those for which it had no room. Memory evicted the others before their turn.
  std::uint64_t without_room = 0;
};

/// Losses are counted by a hash of the model, revision and tenant, so that their table is bounded.
enum class loss_group : std::uint16_t {};
loss_group loss_group_of(const block_space& space);

/// The leader's view of one tier below memory: what it holds, and the orders that move blocks
/// between the two.
///
/// A block enters the index as soon as it is whole in memory, and is `being_stored` until written.
/// Writes hold nothing in memory, so a tier that hangs cannot keep anything from eviction.
class slow_tier {
public:
  slow_tier(slow_tier_config config, std::unique_ptr<eviction_policy> policy, prefix_index& memory);

  const std::string& name() const { return traits_.name; }
  kv_source source() const { return traits_.source; }
  const prefix_index& index() const { return index_; }
  /// Not for inserting or removing blocks.
  prefix_index& index() { return index_; }
  tier_health& health() { return health_; }
  const tier_health& health() const { return health_; }
  bool only_reused() const { return only_reused_; }

  block_state state(const block_key& key) const { return index_.state(index_.find(key)); }
  bool can_read(const block_key& key) const {
    return health_.readable() && state(key) == block_state::whole;
  }

  bool is_shared() const { return !traits_.shared_as.empty(); }

  /// Whether another node has written the block while this one ran.
  bool is_foreign(block_id block) const { return is_shared() && sharing_.blocks[block].is_foreign; }

  /// Lists a shared tier again as soon as it may.
  void refresh_soon() { sharing_.due = std::min(sharing_.due, sharing_.earliest); }

  /// Takes a slice of the last listing of a shared tier into the index.
  void merge_slice(time_point now);
  bool is_merging() const { return sharing_.merging.has_value(); }

  bool is_read_directly() const { return traits_.locate != nullptr; }

  /// For a block that it `can_read`, if it is read directly.
  bool locate(const block_key& key, pin_reply& into) const {
    return traits_.locate(records_[index_.find(key)], into.files, into.checksums);
  }

  /// Notes the use, and queues those blocks for writing that are whole in memory and `wanted`.
  void admit(const block_chain& chain, const std::function<bool(block_id)>& wanted);

  /// Queues all that only memory has. Only blocks that the filter kept away may evict others.
  void admit_everything();

  /// The memory tier has given up a block that may not be written yet.
  void on_evicted(const block_key& key);

  /// Whether a store should wait for this tier's writes. One that is `patient` waits for as long as
  /// the tier keeps answering, and any other only for as long as the tier has earned.
  bool is_worth_waiting_for(bool patient) const {
    return patient ? !health_.failing() && !stalled_ : health_.is_worth_waiting_for();
  }

  /// Whether memory should keep this block until it is written. What a flush waits for is kept
  /// with patience.
  bool should_spare(const block_key& key, bool patient) const;

  /// Fills the new, empty block `into` of the memory tier, or else removes it.
  void read(block_id own, block_id into);
  bool is_filling(block_id memory_block) const {
    return memory_block < filling_.size() && filling_[memory_block];
  }
  std::uint64_t bytes_to_read() const { return bytes_to_read_; }

  void remove_block(block_id block, miss_reason why = {});

  /// As `prefix_index::begin_purges`. It also applies to what a listing under way turns out to
  /// hold.
  std::size_t purge(std::span<const purge_record> purges);

  /// For purges that the node has missed. A block that the tier had with a time in the future may
  /// be of any age, so this takes it too. Returns the keys.
  std::vector<block_key> purge_undated(std::span<const purge_record> purges);

  void correct_times(const std::function<wall_time(wall_time)>& corrected);

  /// Begins to make the erasures so far durable, and all that is queued. For a purge it leaves the
  /// writes out, and goes on to remove what other nodes have written, whose number is the outcome.
  std::uint64_t begin_flush(const std::optional<purge_filter>& purge);
  std::optional<result<std::uint64_t>> flush_outcome(std::uint64_t flush) const {
    return flushes_.at(flush).outcome;
  }
  void end_flush(std::uint64_t flush) { flushes_.erase(flush); }

  /// Ends the purges that still look for other nodes' blocks, which may take long.
  void give_up_purges(const error& reason);

  /// For the end of a client's flush: counts as lost what it has had no room for.
  void count_left_out();
  const std::map<loss_group, lost_blocks>& losses() const { return losses_; }

  struct dispatch {
    std::uint64_t number;
    storage_order order;
    /// The memory tier's blocks, whose locations the order needs.
    std::vector<block_id> locate;
  };

  void pass_time(time_point now);
  std::vector<dispatch> take_orders(time_point now);
  void on_report(std::uint64_t number, storage_report report, time_point now);
  time_point next_wakeup() const;

  tier_stats stats() const;
  std::uint64_t quota_evictions() const { return quota_evictions_; }

  /// Recounts everything, and adds its holds on the memory tier to `memory_holds`.
  status audit(std::map<block_id, std::uint32_t>& memory_holds) const;

private:
  /// A write's place in line, or a read's destination. A write is void once its ticket has changed.
  struct job {
    block_id own;
    block_id into = no_block;
    std::uint64_t ticket = 0;
  };

  struct order_in_flight {
    storage_verb verb;
    std::vector<job> jobs;
    std::uint64_t bytes = 0;
  };

  struct flush_state {
    /// The last write that it waits for to be sent, and the last order that it waits for to end.
    std::uint64_t last_ticket = 0;
    std::uint64_t last_order = 0;
    std::uint64_t own_order = 0;
    std::optional<purge_filter> purge;
    /// Whether only the purge's own order is left.
    bool is_synced = false;
    std::optional<result<std::uint64_t>> outcome;
  };

  /// A listing of a shared tier, on its way into the index. The stages follow each other.
  struct merge {
    enum class stage { match, drop, add, link, done };

    inventory found;
    std::vector<bool> kept;
    stage at = stage::match;
    std::size_t cursor = 0;
  };

  struct sharing_state {
    struct block {
      /// The last listing that had it, or that was under way when it was written.
      std::uint32_t seen_in;
      bool is_foreign;
    };

    flat_table<block> blocks;
    std::uint32_t listings = 0;
    /// Like a purge's, the order is not in `in_flight_`.
    std::uint64_t order = 0;
    std::optional<merge> merging;
    /// What the node has erased since the listing began, which that may still have.
    std::set<record_id> erased;
    time_point began;
    time_point earliest;
    /// For the next listing. `never` until the first is scheduled.
    time_point due = never;
    std::uint64_t written_bytes = 0;
    bool has_other_writers = false;
  };

  const tier_quotas& quotas() const { return index_.namespaces().tenants().quotas(); }
  void restore(const inventory& found);
  block_id insert(const block_key& key, const block_space& space, wall_time written_at);
  void mark_written(block_id block, record_id record);
  void erase(record_id record);
  bool evict_for_quota(const block_space& space);
  bool evict_for(std::uint64_t bytes, const block_space* space = nullptr);
  void evict(block_id block);
  void enqueue(block_id block);
  void admit_with_ancestors(std::span<const block_id> blocks, bool may_evict);
  void leave_out(const block_key& key);
  void note_no_room(const block_space& space, const std::string& reason);
  void lose(const block_space& space, bool without_room);
  void drop_void_writes();
  bool is_void(const job& write) const { return tickets_[write.own] != write.ticket; }

  /// Orders and bytes.
  std::pair<std::size_t, std::uint64_t> count_in_flight(storage_verb verb) const;
  std::uint64_t byte_limit(storage_verb verb) const;
  bool may_send(storage_verb verb) const;
  void send_batch(storage_verb verb, std::vector<dispatch>& orders);
  void send(dispatch next, order_in_flight sent, std::vector<dispatch>& orders);
  void send_flushes(std::vector<dispatch>& orders);
  void send_purge(std::vector<dispatch>& orders);
  void end_purge(const storage_report& report);
  void end_flushes(std::uint64_t order);
  void end_writes(const order_in_flight& ended, const storage_report& report, time_point now);
  void end_reads(const order_in_flight& ended, const storage_report& report);
  void end_read(const job& read, std::span<const std::uint64_t> checksums);

  bool is_refreshing() const { return sharing_.order != 0 || sharing_.merging; }
  bool may_refresh() const;
  void refresh(std::vector<dispatch>& orders, time_point now);
  void end_listing(storage_report report, time_point now);
  void end_refresh(time_point now);
  void merge_one(merge& work);
  void add_foreign(const stored_block& entry, const block_space& space);

  void adopt_early_children(const block_key& key, block_id block);
  void abandon_reads();
  void fail_flushes(std::uint64_t order, storage_verb verb);

  medium_traits traits_;
  std::uint64_t size_;
  bool only_reused_;
  prefix_index& memory_;
  prefix_index index_;
  tier_health health_;
  bool listed_ = false;
  std::vector<purge_record> early_purges_;
  std::vector<purge_filter> early_undated_purges_;
  /// The time that stands in for those that the listing had in the future.
  std::optional<wall_time> undated_;

  /// What the tier last said, and the less that it has turned out to hold.
  std::uint64_t capacity_;
  std::uint64_t working_capacity_;
  time_point capacity_doubted_at_;

  flat_table<record_id> records_;
  /// Not zero while a block waits in `writes_`.
  flat_table<std::uint64_t> tickets_;
  std::deque<job> writes_;
  std::size_t queued_writes_ = 0;
  std::uint64_t last_ticket_ = 0;
  std::deque<job> reads_;
  flat_table<bool> filling_;
  std::uint64_t bytes_to_read_ = 0;
  std::vector<record_id> erasures_;
  /// By parent, the blocks that came here while memory was still receiving that parent.
  std::multimap<block_key, block_key> early_children_;

  /// Memory's blocks that it had no room for, each with whether it is among the losses yet.
  std::map<block_key, bool> left_out_;
  /// Set while it cannot take even one of the blocks that it is given.
  std::string no_room_;
  std::map<loss_group, lost_blocks> losses_;
  std::uint64_t unlogged_losses_ = 0;
  /// When a client's flush last ended, and how many later blocks it has evicted again.
  wall_time flushed_at_;
  std::uint64_t evicted_since_flush_ = 0;

  std::map<std::uint64_t, order_in_flight> in_flight_;
  /// A purge's order lists the whole tier, so it is not in `in_flight_` to be taken for a hang.
  std::uint64_t purge_order_ = 0;
  std::uint64_t last_order_ = 0;
  time_point last_heard_;
  bool silent_ = false;
  bool stalled_ = false;
  duration longest_stall_;
  bool unsynced_ = false;
  time_point sync_at_ = never;
  std::map<std::uint64_t, flush_state> flushes_;
  std::uint64_t last_flush_ = 0;
  tier_counters counters_;
  std::function<wall_time()> wall_clock_;
  std::size_t slice_;
  histogram age_at_eviction_;
  std::uint64_t quota_evictions_ = 0;
  sharing_state sharing_;
};

} // namespace towpath::kv
