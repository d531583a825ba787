// The leader's side of the cluster's directory.

#include <towpath/kv/leader/leader_state.hpp>

#include <algorithm>

namespace towpath::kv {

directory::holdings leader_state::own_holdings() {
  const auto each_key = [this](const std::function<void(const block_key&)>& visit) {
    const auto visit_all = [&visit](const prefix_index& index) {
      index.each_block([&](block_id block) {
        if (index.state(block) == block_state::whole)
          visit(index.key_of(block));
      });
    };
    visit_all(index_);
    for (const auto& tier : tiers_)
      visit_all(tier.index());
  };
  return {[this](const block_key& key) { return holds(key); }, each_key,
          [this](const directory_message& use) { observe(use.purpose, use.keys); }};
}

bool leader_state::holds(const block_key& key) const {
  return index_.state(index_.find(key)) == block_state::whole ||
         std::ranges::any_of(
             tiers_, [&key](const auto& tier) { return tier.state(key) == block_state::whole; });
}

void leader_state::set_members(const std::vector<member>& others, time_point now) {
  directory_.set_members(others, now);
  auto* journal = directory_.is_pooled() ? &journal_ : nullptr;
  index_.keep_journal(journal);
  for (auto& tier : tiers_)
    tier.keep_journal(journal);
  settle(now);
}

void leader_state::on_peer_message(const peer_message& received, time_point now) {
  directory_.on_message(received, now);
  settle(now);
}

void leader_state::announce_changes(time_point now) {
  if (!journal_.empty())
    directory_.announce(std::exchange(journal_, {}), now);
}

void leader_state::locate(channel_id client, std::uint64_t call, request wanted, time_point now) {
  counters_.requested_blocks += wanted.purpose == locate_purpose::load ? wanted.keys.size() : 0;
  observe(wanted.purpose, wanted.keys);
  std::vector<block_state> places;
  if (wanted.purpose == locate_purpose::lookup)
    for (const auto block : index_.find_all(wanted.keys))
      places.push_back(place_of(wanted.keys[places.size()], block));
  directory_.locate(
      std::move(wanted),
      [this, client, call, places = std::move(places)](reply content) {
        content.states = places;
        answer(client, call, std::move(content));
      },
      now);
}

/// A pooled load pins only this node's share, so the policies see its whole chain here.
void leader_state::observe(locate_purpose purpose, std::span<const block_key> keys) {
  if (purpose == locate_purpose::lookup && !tiers_.empty())
    prefetch({.verb = wire_verb::lookup,
              .keys = {std::ranges::find_if(keys, [this](auto& key) { return holds(key); }),
                       keys.end()}});
  if (purpose != locate_purpose::load)
    return;
  const auto blocks = index_.find_all(keys);
  auto held = blocks;
  std::erase(held, no_block);
  for (const auto block : held) {
    index_.hold(block);
    mark_reused(block, true);
  }
  index_.use({use_kind::load, keys, blocks});
  for (const auto block : held)
    index_.drop(block);
  // The pin that follows writes behind, since only it knows how the keys relate.
  for (auto& tier : tiers_)
    tier.admit({keys, {}, false, use_kind::load}, [](block_id) { return false; });
}

} // namespace towpath::kv
