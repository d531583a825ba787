#pragma once

#include <towpath/kv/leader/tier_stack.hpp>

namespace towpath::kv {

/// The blocks that the node has lately got, lost or moved, for the clients that tell a router. It
/// keeps nothing until the first of them asks.
class change_feed {
public:
  explicit change_feed(const tier_stack& tiers) : tiers_(tiers) {}

  void add(std::span<const key_change> changes);
  watch_reply since(std::uint64_t cursor);

private:
  const tier_stack& tiers_;
  /// Two rings.
  flat_table<std::uint64_t> tags_;
  flat_table<block_state> places_;
  /// The number of the next change. No change has zero, which is a client's first cursor.
  std::uint64_t next_ = 1;
};

} // namespace towpath::kv
