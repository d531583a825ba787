#include <towpath/kv/leader/placement/hot_prefixes.hpp>

#include <towpath/core/rendezvous.hpp>
#include <towpath/kv/directory/directory_protocol.hpp>
#include <towpath/kv/directory/holder_map.hpp>

namespace towpath::kv {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t watched_junctions = 4096;
constexpr std::size_t max_prefixes = 256;
constexpr std::size_t max_stretches = 8;

// A prefix is hot after three further chains, or nine requests that each came to another node than
// the last. One that takes a sixteenth of the memory needs twice that, and so on.
constexpr std::uint32_t chain_heat = 3;
constexpr std::uint32_t node_heat = 1;
constexpr std::uint32_t min_heat = 9;
constexpr std::uint64_t costly_share = 16;

// The hot prefixes that a node has had copied take at most this share of its memory.
constexpr std::uint64_t max_share = 4;

// A member may have evicted its copy, so it is asked again while the prefix is in use.
constexpr duration offer_interval = 5s;

} // namespace

void hot_prefixes::on_located(std::span<const block_key> keys, const locate_reply& answer,
                              time_point now) {
  auto runs = members_.all().empty() ? std::vector<holder_run>{} : cover(answer.runs, 0);
  if (runs.empty())
    return;
  const auto end = runs.back().end;
  const auto last = tag_of(keys[end - 1]);
  const auto next = end < keys.size() ? tag_of(keys[end]) : 0;
  told_.resize(watched_junctions);
  if (next != 0 && std::exchange(told_[next % watched_junctions], next) == next)
    return;
  runs.resize(std::min(runs.size(), max_stretches));
  for (const auto& run : runs) {
    const peers::branch seen{last, next, keys[run.end - 1], run.end - run.first};
    if (run.holder == 0)
      on_branch({}, seen, now);
    for (const auto& [link, each] : members_.all())
      if (each.who.id == answer.holders[run.holder] && each.report)
        members_.send(link, seen);
  }
}

/// Returns the junction's heat, or zero if a hotter one has its place.
std::uint32_t hot_prefixes::warm(channel_id from, const peers::branch& seen, time_point now) {
  junctions_.resize(watched_junctions);
  const auto id = rendezvous_score(seen.junction, tag_of(seen.tip));
  auto& slot = junctions_[id % watched_junctions];
  if (now > slot.warmed_at + cooling_time)
    slot = {};
  if (slot.id != id && slot.heat > chain_heat) {
    slot.heat -= chain_heat;
    return 0;
  }
  if (slot.id != id)
    slot = {.id = id, .node = from};
  slot.warmed_at = now;
  if (seen.next == 0) {
    slot.heat += std::exchange(slot.node, from) != from ? node_heat : 0;
  } else if (std::ranges::count(slot.chains, seen.next) == 0) {
    slot.chains = {seen.next, slot.chains[0]};
    slot.heat += chain_heat;
  }
  return slot.heat = std::min<std::uint32_t>(slot.heat, UINT16_MAX);
}

void hot_prefixes::on_branch(channel_id from, const peers::branch& seen, time_point now) {
  const auto heat = warm(from, seen, now);
  const auto& memory = tiers_.memory();
  const auto tip = heat >= min_heat ? memory.find(seen.tip) : no_block;
  if (memory.state(tip) != block_state::whole)
    return;
  const auto bytes =
      std::min<std::uint64_t>(seen.blocks, max_blocks_per_call) * memory.bytes_of(tip);
  if (!prefixes_.contains(seen.tip)) {
    if (prefixes_.size() == max_prefixes || copied_bytes_ + bytes > memory.capacity() / max_share ||
        heat < min_heat + min_heat * costly_share * bytes / memory.capacity())
      return;
    if (prefixes_.empty())
      check_at_ = now + cooling_time / 10;
    copied_bytes_ += prefixes_[seen.tip].bytes = bytes;
  }
  // A member tells the holder only while it lacks the prefix itself.
  auto* to = members_.find(from);
  if (to = to != nullptr && to->takes_blocks() ? to : first_choice(seen.junction); to != nullptr)
    copy_to(*to, seen, now);
}

/// Each holder picks the same member again, so a prefix that only its own clients use gets one
/// copy.
neighbour* hot_prefixes::first_choice(std::uint64_t junction_tag) {
  std::pair<std::uint64_t, neighbour*> best;
  for (auto& [link, each] : members_.all())
    if (const auto score = rendezvous_score(static_cast<std::uint64_t>(each.who.id), junction_tag);
        each.takes_blocks() && score >= best.first)
      best = {score, &each};
  return best.second;
}

void hot_prefixes::copy_to(neighbour& to, const peers::branch& seen, time_point now) {
  auto& sent = prefixes_.at(seen.tip).copies[to.who.link];
  if (now < sent.offered_at + offer_interval || now < to.avoid_until)
    return;
  sent.offered_at = now;
  const auto& memory = tiers_.memory();
  std::vector<block_id> blocks;
  for (auto block = memory.find(seen.tip);
       blocks.size() < seen.blocks && memory.state(block) == block_state::whole;
       block = memory.parent_of(block))
    blocks.push_back(block);
  std::ranges::reverse(blocks);
  const auto done = [this, tip = seen.tip,
                     link = to.who.link](std::span<const handovers::offered_block> offered) {
    const auto found = prefixes_.find(tip);
    if (found == prefixes_.end() || !found->second.copies.contains(link))
      return;
    auto& keys = found->second.copies.at(link).keys;
    for (const auto& each : offered)
      if (each.outcome == peers::taken::stored)
        keys.push_back(tiers_.memory().key_of(each.block));
    std::ranges::sort(keys);
    keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  };
  offers_.offer(to, peers::motive::hot, 0, blocks, done, now);
}

void hot_prefixes::on_member_lost(channel_id link) {
  for (auto& [tip, each] : prefixes_)
    each.copies.erase(link);
}

void hot_prefixes::advance(time_point now) {
  if (now < next_wakeup())
    return;
  check_at_ = now + cooling_time / 10;
  const auto& memory = tiers_.memory();
  // A copy of what the node has lost may be the last one, and is left to its holder's policy.
  const auto has_cooled = [&](const block_key& key) {
    const auto block = memory.find(key);
    return memory.state(block) == block_state::whole &&
           std::chrono::milliseconds{tiers_.idle().of(block)} >= cooling_time;
  };
  std::erase_if(prefixes_, [&](const auto& each) {
    if (memory.find(each.first) != no_block && !has_cooled(each.first))
      return false;
    for (const auto& [link, sent] : each.second.copies) {
      peers::drop cooled;
      std::ranges::copy_if(sent.keys, std::back_inserter(cooled.keys), has_cooled);
      if (!cooled.keys.empty())
        members_.send(link, cooled);
    }
    copied_bytes_ -= each.second.bytes;
    return true;
  });
}

} // namespace towpath::kv
