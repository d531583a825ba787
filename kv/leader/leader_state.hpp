#pragma once

#include <towpath/actors/liveness.hpp>
#include <towpath/kv/directory/directory.hpp>
#include <towpath/kv/leader/slow_tier.hpp>
#include <towpath/kv/leader/worker_groups.hpp>
#include <towpath/messages/frame.hpp>

#include <list>

namespace towpath::kv {

struct leader_config {
  std::string tier_name;
  std::uint64_t capacity = 0;
  /// The most that one client may hold for writing, and so the most that its hanging can cost.
  std::uint64_t client_write_limit = UINT64_MAX;
  duration lease_timeout = std::chrono::seconds{3};
  std::function<wall_time()> wall_clock = [] {
    return std::chrono::floor<std::chrono::milliseconds>(std::chrono::system_clock::now());
  };
  /// Zero means that blocks never expire.
  duration ttl{};
  incarnation self{};
  std::string address;
  /// The transports that clients come by.
  std::vector<std::string> paths{"shm"};
};

/// The leader tells its transports' channels apart by the top byte.
constexpr channel_id client_on(std::size_t path, channel_id channel) {
  return channel_id{path << 56U | static_cast<std::uint64_t>(channel)};
}

constexpr std::pair<std::size_t, channel_id> path_and_channel_of(channel_id client) {
  const auto bits = static_cast<std::uint64_t>(client);
  return {bits >> 56U, channel_id{bits << 8U >> 8U}};
}

/// The leader's logic: clients' frames and tiers' reports in, replies and orders out. It keeps the
/// clients' leases, a fair queue of the stores that wait for room, and the loads that wait for a
/// slow tier. Clients reach the memory tier alone, so all blocks pass through it.
///
/// Its members are in leader_state.cpp (clients and leases), stores.cpp, loads.cpp, pooling.cpp and
/// upkeep.cpp.
class leader_state {
public:
  /// A reply to send. With an order, the memory tier carries that out first and supplies the
  /// locations.
  struct outgoing {
    channel_id client{};
    std::uint64_t call = 0;
    reply content;
    std::optional<tier_order> order;
    /// If set, the locations go with this to slow tier `tier` instead, as its order `call`.
    std::optional<storage_order> storage;
    std::size_t tier = 0;
  };

  leader_state(leader_config config, std::unique_ptr<eviction_policy> policy);
  leader_state(const leader_state&) = delete;
  leader_state& operator=(const leader_state&) = delete;

  /// Before anything else, and the fastest first.
  void add_tier(slow_tier_config config, std::unique_ptr<eviction_policy> policy);

  void on_opened(channel_id client) { clients_.try_emplace(client); }

  /// Fails if the client has broken the protocol. Its channel should then be closed.
  status on_frame(channel_id client, const frame& received, time_point now);

  /// The client can no longer touch the arena, so all that it held comes back.
  void on_closed(channel_id client, time_point now);

  void on_report(std::size_t tier, std::uint64_t order, storage_report report, time_point now);

  using purge_callback = std::function<void(result<purge_counts>)>;

  /// Hides the blocks now, and calls `done` once every tier has erased them or failed to.
  void purge(const purge_filter& filter, purge_callback done, time_point now);

  /// Applies the purges that the node has missed.
  void catch_up(std::span<const purge_record> purges, time_point now);

  void set_members(const std::vector<member>& others, time_point now);
  void on_peer_message(const peer_message& received, time_point now);
  incarnation self() const { return config_.self; }
  std::vector<peer_message> take_peer_messages() { return directory_.take_outgoing(); }

  /// Refuses new calls but `flush`, and lets those under way end.
  void begin_drain() { draining_ = true; }

  /// Refuses new work, and writes out what is only in memory.
  void begin_stop(time_point now);
  bool has_stopped() const { return stopping_ && flushes_.empty(); }

  /// Applies deadlines, and deals with hung clients.
  void advance(time_point now);

  time_point next_wakeup() const;

  std::vector<outgoing> take_outgoing() { return std::exchange(outgoing_, {}); }

  cache_stats stats() const;

  /// Recounts everything, and describes the first inconsistency. For tests and the simulator.
  status audit() const;

  struct holdings {
    std::size_t pins = 0;
    std::size_t allocations = 0;
    std::uint64_t quarantined_bytes = 0;
    time_point last_granted;
  };

  holdings held_by(channel_id client) const;

  const prefix_index& index() const { return index_; }

private:
  struct lease {
    std::vector<block_id> blocks;
    /// The cells that the holder may write. Empty for a pin.
    std::vector<std::uint32_t> part;
    std::uint64_t write_bytes = 0;
    bool quarantined = false;
    time_point granted;
    /// The store that it is for, if there are slow tiers to tell.
    std::unique_ptr<request> store;
    /// Of the holder's part of the blocks.
    std::uint64_t moved_bytes = 0;
  };

  struct client_state {
    std::map<lease_id, lease> leases;
    std::uint64_t write_bytes = 0;
    std::size_t leased_blocks = 0;
  };

  struct waiting_call {
    channel_id client;
    std::uint64_t call;
    request wanted;
    time_point deadline;
  };

  struct pending_store : waiting_call {
    /// Until then it waits for blocks to be written, and does not evict them unwritten. `never`
    /// once that time has passed.
    time_point patient_until;
    time_point arrived;
  };

  enum class room { made, held, unwritten };

  /// A `pin` or `place` that waits for a slow tier.
  struct pending_load : waiting_call {
    /// The leading blocks, held in memory, and how many of them have been found whole.
    std::vector<block_id> blocks;
    std::size_t ready = 0;
    /// Why `blocks` is shorter than the run of cached ones, or `made` if it is not.
    room stopped_by = room::made;
    /// Whether an onward round would find more.
    bool more = false;
    /// Whether its keys were cut short before one that the client will read from a file.
    bool files_follow = false;
    /// For `place`: the keys that needed nothing, and whether the rest are queued for writing.
    std::uint32_t placed = 0;
    bool writing = false;
    time_point room_deadline;
  };

  /// Waits for each slow tier to make something durable.
  struct pending_flush {
    std::vector<std::uint64_t> numbers;
    std::function<void(const status&)> done;
    channel_id client{};
    std::uint64_t call = 0;
  };

  enum class attempt { answered, waits_for_room, waits_for_writes, waits_for_own_limit };

  struct allocation;

  status dispatch(channel_id client, std::uint64_t call, request wanted, time_point now);
  bool is_in_use(channel_id client, lease_id id) const;
  status admit_call(const client_state& holder, const request& wanted) const;
  status admit_waiting(const request& wanted) const;
  void cancel_waiting(channel_id client, std::optional<lease_id> only);
  tier_order take_order(std::vector<block_id> locate);
  void grant(channel_id client, std::uint64_t call, lease lent, reply content, time_point now);
  void end_lease(channel_id client, lease_id id, bool committed = false);
  void on_hung(channel_id client);
  void answer(channel_id client, std::uint64_t call, reply content);
  void refuse(channel_id client, std::uint64_t call, error reason);
  /// Does all that the last event has made possible.
  void settle(time_point now);

  void allocate(waiting_call call, time_point now);
  attempt try_allocate(const pending_store& store, bool may_take_room, time_point now);
  allocation claim_blocks(const request& wanted, std::uint64_t write_bytes, bool may_take_room,
                          bool patient);
  std::size_t count_cached(const request& wanted, std::span<const block_id> found) const;
  bool may_overflow(const request& wanted) const;
  status commit(channel_id client, std::uint64_t call, const request& wanted);
  void serve_stores(time_point now);
  room make_room(std::uint64_t bytes, bool patient);
  void mark_reused(block_id block, bool reused);
  void note_stored(block_id block);
  void write_behind(const request& wanted, use_kind kind);

  /// The fastest slow tier that can read the block, or their number.
  std::size_t source_of(const block_key& key, std::string_view tier = {}) const;
  block_state place_of(const block_key& key, block_id block) const;
  reply probe(const request& wanted);
  void prefetch(const request& wanted);
  void start_load(waiting_call call, time_point now);
  /// The tier whose file the client should read this block from, if any.
  const slow_tier* direct_source(const request& wanted, const block_key& key) const;
  bool answer_with_files(pending_load& load);
  /// Returns whether the load has been answered.
  bool advance_load(pending_load& load, time_point now);
  bool advance_placing(pending_load& load, time_point now);
  void note_use(const pending_load& load, use_kind kind);
  void extend(pending_load& load, std::uint64_t max_bytes = UINT64_MAX);
  void answer_pin(pending_load& load, time_point now);
  void shorten(pending_load& load, std::size_t blocks);
  bool is_filling(block_id block) const;
  void report_damage(const client_state& holder, const request& report);

  directory::holdings own_holdings();
  bool holds(const block_key& key) const;
  void locate(channel_id client, std::uint64_t call, request wanted, time_point now);
  void observe(locate_purpose purpose, std::span<const block_key> keys);
  void announce_changes(time_point now);

  slow_tier* tier_named(std::string_view name);
  status check_tier(const std::string& name) const;
  bool is_in(const std::string& tier, const block_key& key);
  void remove_everywhere(const block_key& key);
  purge_counts remove_purged(std::span<const purge_record> purges);
  bool was_purged(const request& wanted) const;
  void begin_flush(bool writes, pending_flush flush);
  void end_flushes();
  wall_time expiry_cutoff() const;
  void expire(std::span<const block_key> keys);
  void sweep(time_point now);

  leader_config config_;
  prefix_index index_;
  std::deque<slow_tier> tiers_;
  liveness liveness_;
  worker_groups groups_;
  std::map<channel_id, client_state> clients_;
  std::list<pending_store> stores_;
  std::list<pending_load> loads_;
  std::list<pending_flush> flushes_;
  bool queue_waits_for_room_ = false;
  bool queue_waits_for_writes_ = false;
  bool queue_may_move_ = false;
  bool draining_ = false;
  bool stopping_ = false;

  directory directory_{config_.self, config_.address, own_holdings()};
  /// The keys that may have to be announced.
  std::vector<block_key> journal_;

  /// For a tier that takes only reused blocks: tags of stored keys, and which blocks came again.
  flat_table<std::uint32_t> stored_tags_;
  flat_table<bool> reused_;

  std::deque<purge_filter> last_purges_;
  std::uint64_t purges_ = 0;
  time_point sweep_at_ = never;
  cache_counters counters_;
  /// Of the event in hand.
  time_point now_;
  /// For each block of memory, which tier its next hit counts for. Zero is memory.
  flat_table<std::uint8_t> came_from_;
  std::vector<std::uint64_t> hits_per_tier_{0};
  histogram age_at_eviction_;
  histogram credit_waits_;
  /// Loads and then stores, for each path.
  std::vector<traffic_stats> traffic_;
  std::vector<outgoing> outgoing_;
};

/// The bytes of a request's part of some blocks, if all cells had one size.
inline std::uint64_t part_bytes(const request& wanted, std::size_t blocks) {
  return blocks * wanted.space.block_bytes * wanted.part.size() / wanted.space.cells;
}

/// A request shows reuse only once: in its first round, and for the rank that has the first cell.
use_kind kind_of_use(const request& wanted);

} // namespace towpath::kv
