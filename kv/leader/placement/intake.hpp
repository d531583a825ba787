#pragma once

#include <towpath/kv/leader/placement/block_read.hpp>
#include <towpath/kv/leader/placement/neighbours.hpp>
#include <towpath/kv/leader/purges.hpp>

namespace towpath::kv {

/// The receiver's side of handovers: it makes room for what it is offered, has the bytes read, and
/// shows the blocks once the sender has confirmed them.
class intake {
public:
  /// `answer` sends the last message of a handover.
  intake(const leader_config& config, tier_stack& tiers, const purges& purged, outbox& out,
         neighbours& members, placement_counters& counters,
         std::function<void(channel_id, peers::kept)> answer)
      : config_(config), tiers_(tiers), purges_(purged), out_(out), members_(members),
        counters_(counters), answer_(std::move(answer)) {}

  void on_offer(const member& from, peers::offer content, time_point now);
  void on_located(std::uint64_t number, location_list locations, time_point now);

  /// The read touches the arena no more. The first `current` blocks were still the sender's.
  void on_read(std::uint64_t number, const result<std::size_t>& current, time_point now);
  void on_confirm(channel_id link, const peers::confirm& message);
  void on_member_lost(channel_id link);

  void advance(time_point now);
  time_point next_wakeup() const;
  std::vector<block_read> take_reads() { return std::exchange(reads_, {}); }

  /// Adds its holds on memory to `holds`.
  void audit(std::map<block_id, std::uint32_t>& holds) const;

private:
  struct job {
    member from;
    peers::offer content;
    /// When it made room, by both clocks.
    time_point began;
    wall_time began_at;
    std::vector<peers::taken> outcomes;
    /// One for each key, and `no_block` for those that it does not read.
    std::vector<block_id> blocks;
    std::size_t current = 0;
    /// `never` until it waits for the confirmation. A read has its own deadline.
    time_point deadline = never;
  };

  bool make_room(const peers::offer& content, bool may_evict);
  void claim_blocks(job& work);
  void link(const block_key& key, block_id block, const block_key& parent);
  void commit(job& work, std::span<const std::uint64_t> ages_ms);
  void show_to_policies(const job& work);
  void end(std::uint64_t number, std::string problem);

  const leader_config& config_;
  tier_stack& tiers_;
  const purges& purges_;
  outbox& out_;
  neighbours& members_;
  placement_counters& counters_;
  std::function<void(channel_id, peers::kept)> answer_;
  std::map<std::uint64_t, job> jobs_;
  std::vector<block_read> reads_;
  /// By parent, the blocks that came before it did. A long chain is passed on from its end.
  std::multimap<block_key, block_key> early_children_;
};

} // namespace towpath::kv
