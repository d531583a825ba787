#pragma once

#include <towpath/kv/leader/placement/neighbours.hpp>
#include <towpath/kv/leader/tier_stack.hpp>

namespace towpath::kv {

/// The sender's side of handovers. It holds the blocks of each until the member has answered, or
/// has been silent for too long. A member that reads them after that finds their generations
/// changed, or their confirmation missing.
class handovers {
public:
  struct offered_block {
    block_id block = no_block;
    /// Its `idle_times::stamp` when it was offered.
    std::uint32_t stamp = 0;
    peers::taken outcome{};
  };

  /// Runs once for each part of an offer, while its blocks are still held.
  using callback = std::function<void(std::span<const offered_block>)>;

  /// The most that are worth putting into one `offer` call.
  static constexpr std::size_t max_blocks = blocks_per_slice;

  handovers(const leader_config& config, tier_stack& tiers, neighbours& members, outbox& out,
            placement_counters& counters)
      : config_(config), tiers_(tiers), members_(members), out_(out), counters_(counters) {}

  /// The blocks are whole, and parents come before their children.
  void offer(neighbour& to, peers::motive why, std::uint32_t bar_ms,
             std::span<const block_id> blocks, const callback& done, time_point now);

  bool contains(std::uint64_t number) const { return jobs_.contains(number); }
  void on_located(std::uint64_t number, location_list locations);
  void on_copied(channel_id link, const peers::copied& message, time_point now);
  void on_kept(channel_id link, const peers::kept& message, time_point now);
  void on_member_lost(channel_id link, time_point now);

  void advance(time_point now);
  time_point next_wakeup() const;

  /// Adds its holds on memory to `holds`.
  void audit(std::map<block_id, std::uint32_t>& holds) const;

private:
  struct job {
    channel_id link{};
    peers::offer content;
    std::vector<offered_block> blocks;
    std::uint64_t bytes = 0;
    callback done;
  };

  void begin(neighbour& to, job work, std::span<const block_id> blocks, time_point now);
  void end(std::uint64_t number, const std::string& problem, time_point now);
  time_point deadline_of(const job& work) const;

  const leader_config& config_;
  tier_stack& tiers_;
  neighbours& members_;
  outbox& out_;
  placement_counters& counters_;
  std::map<std::uint64_t, job> jobs_;
};

} // namespace towpath::kv
