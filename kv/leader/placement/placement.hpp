#pragma once

#include <towpath/kv/leader/figures/hit_figures.hpp>
#include <towpath/kv/leader/placement/evacuation.hpp>
#include <towpath/kv/leader/placement/hot_prefixes.hpp>
#include <towpath/kv/leader/placement/intake.hpp>
#include <towpath/kv/leader/placement/overflow.hpp>

namespace towpath::kv {

/// Moves and copies blocks between the members' memories, in the background. It tells the others
/// how the node's memory stands, and hands each of their messages to the part whose job that is.
class placement {
public:
  placement(const leader_config& config, tier_stack& tiers, const purges& purged, outbox& out,
            directory& holders, hit_figures& figures);
  placement(const placement&) = delete;
  placement& operator=(const placement&) = delete;

  overflow& spill() { return overflow_; }

  void set_members(const std::vector<member>& others, time_point now);
  void on_message(const peer_message& received, time_point now);

  /// The memory tier has said where a handover's blocks are.
  void on_located(std::uint64_t number, location_list locations, time_point now);
  void on_read(std::uint64_t number, const result<std::size_t>& current, time_point now) {
    intake_.on_read(number, current, now);
  }

  /// These are for the calls of the node's own clients.
  void on_holders_found(std::span<const block_key> keys, const locate_reply& answer,
                        time_point now);
  void on_removed(std::span<const block_key> keys, time_point now);
  void on_stop(const stop_notice& report);

  /// Blocks have been used, stored or lost, so the last report is out of date.
  void on_activity() { has_news_ = true; }

  /// From here on the node takes no blocks.
  void begin_evacuation(time_point deadline, std::function<void()> done, time_point now);
  void refuse_blocks();

  void advance(time_point now);
  void do_slice(time_point now) { evacuation_.advance(now); }
  time_point next_slice() const { return evacuation_.next_wakeup(); }

  /// Comes after the node's changes have been announced.
  void send_answers(time_point now);
  time_point next_wakeup() const;
  std::vector<peer_message> take_outgoing() { return members_.take_outgoing(); }
  std::vector<block_read> take_reads() { return intake_.take_reads(); }

  const placement_counters& counters() const { return counters_; }
  void audit(std::map<block_id, std::uint32_t>& holds) const;

private:
  struct handler;

  peers::report own_report() const;
  void add_up_capacities();

  tier_stack& tiers_;
  directory& directory_;
  hit_figures& figures_;
  placement_counters counters_;
  neighbours members_;
  handovers offers_;
  intake intake_;
  overflow overflow_{tiers_, members_, offers_};
  hot_prefixes hot_{tiers_, members_, offers_};
  evacuation evacuation_;
  /// The ends of handovers, which go out once other nodes would find their blocks here.
  std::vector<std::pair<channel_id, peers::kept>> answers_;
  bool takes_blocks_ = true;
  bool has_news_ = false;
  time_point report_at_;
};

} // namespace towpath::kv
