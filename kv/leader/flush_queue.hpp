#pragma once

#include <towpath/kv/leader/tier_stack.hpp>

#include <list>

namespace towpath::kv {

/// Those who wait for every slow tier to make something durable: a client's flush, a purge, or the
/// node's stop.
class flush_queue {
public:
  /// After a purge, each tier has a count of the other nodes' blocks that it removed.
  using callback = std::function<void(const status&, std::span<const std::uint64_t> purged)>;

  explicit flush_queue(tier_stack& tiers) : tiers_(tiers) {}

  /// Covers the erasures so far, and either all queued writes or what is left of a purge. `done`
  /// runs in a later `settle`, unless `call` is cancelled first.
  void begin(const std::optional<purge_filter>& purge, callback done,
             std::optional<call_id> call = {});

  void cancel(call_filter calls);
  void settle();
  std::size_t size() const { return waiting_.size(); }

private:
  struct flush {
    callback done;
    std::optional<call_id> call;
    /// Each tier's own number for it.
    std::vector<std::uint64_t> numbers;
  };

  tier_stack& tiers_;
  std::list<flush> waiting_;
};

} // namespace towpath::kv
