#pragma once

#include <towpath/actors/lease_ledger.hpp>
#include <towpath/kv/leader/tier_stack.hpp>

namespace towpath::kv {

/// The blocks of memory that clients have pinned or are writing. The accounts, the write limit and
/// the watch for hung clients are the `lease_ledger`'s; this class says what those mean for blocks.
class lease_table {
public:
  struct holdings {
    std::size_t pins = 0;
    std::size_t allocations = 0;
    std::uint64_t quarantined_bytes = 0;
    time_point last_granted;
  };

  lease_table(const leader_config& config, tier_stack& tiers, outbox& out,
              cache_counters& counters);

  void on_opened(channel_id client);
  bool is_open(channel_id client) const;
  void heard_from(channel_id client);

  /// The client can no longer touch the arena, so all that it held comes back.
  void on_closed(channel_id client, time_point now);

  /// Refuses a client that holds too much to be given this many more blocks.
  status admit(channel_id client, std::size_t blocks) const;

  /// The bytes that the client holds for writing.
  std::uint64_t write_bytes(channel_id client) const;

  /// How many more bytes a client that holds `write_bytes` may get, in blocks of `block_bytes`.
  std::uint64_t write_allowance(std::uint64_t write_bytes, std::uint64_t block_bytes) const {
    return ledger_.allowance(write_bytes, block_bytes);
  }

  /// These answer the call, and take over one hold on each of the blocks.
  void grant_pin(call_id call, const block_request& wanted, std::vector<block_id> blocks,
                 pin_reply content, time_point now);
  void grant_allocation(call_id call, allocate_request wanted, std::vector<block_id> blocks,
                        allocate_reply content, time_point now);

  bool contains(call_id call) const;

  /// Fails with `protocol`, and keeps the lease, if the commit does not match it.
  result<commit_reply> commit(channel_id client, const commit_request& wanted, time_point now);

  void release(channel_id client, lease_id id, time_point now);
  void report_damage(channel_id client, const damage_notice& report);

  /// Takes back the pins of hung clients, and quarantines what they can still write to.
  void advance(time_point now);
  time_point next_wakeup() const { return ledger_.next_wakeup(); }

  /// What loads have moved, and what stores have.
  std::pair<std::uint64_t, std::uint64_t> moved_bytes() const;

  holdings held_by(channel_id client) const;
  void add_stats(cache_stats& totals) const;

  /// Recounts the accounts, and adds the leases' holds on memory to `holds`.
  status audit(std::map<block_id, std::uint32_t>& holds) const;

private:
  struct leased_blocks {
    std::vector<block_id> blocks;
    /// The cells that the holder may write. Empty for a pin.
    std::vector<std::uint32_t> part;
    /// The size of the holder's part of the blocks.
    std::uint64_t moved_bytes = 0;
    time_point granted;
    /// The store that it is for, if there are slow tiers to tell.
    std::unique_ptr<allocate_request> store;
  };

  using ledger = lease_ledger<leased_blocks>;

  template <class Reply>
  void grant(call_id call, ledger::lease lent, Reply content, time_point now);
  void give_back(channel_id client, const leased_blocks& lent, bool committed, time_point now);

  const leader_config& config_;
  tier_stack& tiers_;
  outbox& out_;
  cache_counters& counters_;
  ledger ledger_;
  /// Loads and then stores, for each path.
  std::vector<traffic_stats> traffic_;
};

} // namespace towpath::kv
