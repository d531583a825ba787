#pragma once

#include <towpath/kv/directory/directory.hpp>
#include <towpath/kv/leader/change_feed.hpp>
#include <towpath/kv/leader/clock_watch.hpp>
#include <towpath/kv/leader/expiry.hpp>
#include <towpath/kv/leader/figures/activity_history.hpp>
#include <towpath/kv/leader/flush_accounts.hpp>
#include <towpath/kv/leader/load_queue.hpp>
#include <towpath/kv/leader/placement/placement.hpp>
#include <towpath/kv/leader/store_queue.hpp>
#include <towpath/kv/leader/worker_groups.hpp>
#include <towpath/messages/frame.hpp>

namespace towpath::kv {

/// The leader's logic: clients' frames and tiers' reports in, replies and orders out. It hands
/// each event to the part whose job that is, and then lets all parts do what has become possible.
class leader_state {
public:
  leader_state(leader_config config, std::unique_ptr<eviction_policy> policy);
  leader_state(const leader_state&) = delete;
  leader_state& operator=(const leader_state&) = delete;

  /// Before anything else, and the fastest first.
  void add_tier(slow_tier_config config, std::unique_ptr<eviction_policy> policy);

  void on_opened(channel_id client) { leases_.on_opened(client); }

  /// Fails if the client has broken the protocol. Its channel should then be closed.
  status on_frame(channel_id client, const frame& received, time_point now);

  /// The client can no longer touch the arena, so all that it held comes back.
  void on_closed(channel_id client, time_point now);

  void on_report(std::size_t tier, std::uint64_t order, storage_report report, time_point now);

  /// Hides the blocks now, and calls `done` once every tier has erased them or failed to.
  void purge(const purge_filter& filter, purges::callback done, time_point now);

  /// Applies the purges that the node has missed.
  void catch_up(const missed_purges& missed, time_point now);

  /// How far the wall clock has been set back since this was last asked.
  std::chrono::milliseconds take_clock_steps() { return clock_.take_steps(); }

  void set_members(const std::vector<member>& others, time_point now);
  void on_peer_message(leader_topic topic, const peer_message& received, time_point now);
  incarnation self() const { return config_.self; }
  std::vector<peer_message> take_peer_messages(leader_topic topic) {
    return topic == leader_topic::directory ? directory_.take_outgoing()
                                            : placement_.take_outgoing();
  }

  /// The answer to an `outgoing` that `is_for_leader`.
  void on_located(std::uint64_t number, location_list locations, time_point now);

  /// Each read is answered with `on_read`.
  std::vector<block_read> take_reads() { return placement_.take_reads(); }
  void on_read(std::uint64_t number, const result<std::size_t>& current, time_point now);

  /// For a node that has no way to read from its members.
  void refuse_blocks() { placement_.refuse_blocks(); }

  /// Has the members take its blocks, and calls `done` when they have, or at `deadline`.
  void hand_over(time_point deadline, std::function<void()> done, time_point now);

  /// Refuses new calls but `flush`, and lets those under way end.
  void begin_drain();

  /// Refuses new work, and writes out what is only in memory.
  void begin_stop(time_point now);
  bool has_stopped() const { return stopping_ && flushes_.size() == 0; }

  /// Applies deadlines, and deals with hung clients.
  void advance(time_point now);

  /// Does a slice of each piece of work that grows with the index, if any is due. Calls then have
  /// the leader to themselves for a moment, which `clock` tells the start of.
  void do_slices(const std::function<time_point()>& clock);

  time_point next_wakeup() const;

  std::vector<outgoing> take_outgoing() { return out_.take(); }

  /// The history ends at `now`.
  cache_stats stats(time_point now = {}) const;

  /// Recounts everything, and describes the first inconsistency. For tests and the simulator.
  status audit() const;

  lease_table::holdings held_by(channel_id client) const { return leases_.held_by(client); }
  const prefix_index& index() const { return tiers_.memory(); }

private:
  /// Has one function for each verb.
  struct dispatcher;

  directory::holdings own_holdings();
  void observe(locate_purpose purpose, std::span<const block_key> keys);
  time_point next_slice() const;
  void begin_event(time_point now);
  activity total_activity() const;
  void announce_changes(time_point now);
  void cancel(call_filter calls);
  void look_at_clock(time_point now);

  /// Does all that the last event has made possible.
  void settle(time_point now);

  leader_config config_;
  cache_counters counters_;
  outbox out_;
  tier_stack tiers_;
  lease_table leases_{config_, tiers_, out_, counters_};
  flush_queue flushes_{tiers_};
  flush_accounts accounts_{tiers_};
  clock_watch clock_{config_, tiers_};
  purges purges_{config_, tiers_, flushes_};
  expiry expiry_{config_, tiers_};
  directory directory_{config_.self, config_.address, own_holdings(), config_.slice};
  hit_figures figures_{tiers_, directory_};
  placement placement_{config_, tiers_, purges_, out_, directory_, figures_};
  store_queue stores_{config_, tiers_, leases_, purges_, placement_.spill(), out_};
  load_queue loads_{config_, tiers_, leases_, out_, counters_};
  worker_groups groups_{out_};
  change_feed feed_{tiers_};
  activity_history history_;
  /// The keys that have come or gone, and have yet to be announced.
  std::vector<key_change> journal_;
  time_point rest_until_;
  bool draining_ = false;
  bool stopping_ = false;
};

} // namespace towpath::kv
