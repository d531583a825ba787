#pragma once

#include <towpath/kv/leader/tier_stack.hpp>

namespace towpath::kv {

/// What each client's next flush has to report: the blocks that never reached a slow tier, of the
/// models and tenants that it stores. As with fsync, a client is told of each loss once.
///
/// A client that has stored nothing flushes for others, and is told what no flush has reported yet.
class flush_accounts {
public:
  explicit flush_accounts(tier_stack& tiers) : tiers_(tiers) {}

  void on_store(channel_id client, const block_space& space);
  void on_flush(channel_id client);
  void on_closed(channel_id client) { accounts_.erase(client); }

  /// A client that has flushed cares for durability, so its stores wait for the slow tiers.
  bool is_patient(channel_id client) const;

  /// The answer to a flush that the tiers have ended with `outcome`.
  status answer(channel_id client, const status& outcome);

private:
  /// For each tier, the losses that are not to be reported again.
  using marks = std::map<loss_group, std::vector<lost_blocks>>;

  struct account {
    marks known;
    bool has_flushed = false;
  };

  std::vector<lost_blocks> losses_of(loss_group group) const;

  tier_stack& tiers_;
  std::map<channel_id, account> accounts_;
  marks reported_;
};

} // namespace towpath::kv
