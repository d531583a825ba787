#include <towpath/kv/leader/placement/overflow.hpp>

namespace towpath::kv {
namespace {

// A node's coldest blocks have been idle about twice as long as its median one. So at this factor
// most of the member's blocks are colder than what it is given, and like nodes pass nothing.
constexpr std::uint64_t colder_factor = 2;

} // namespace

bool overflow::frees(std::uint64_t bytes) {
  if (!has_members() || tiers_.memory().has_room(bytes))
    return false;
  pass_until_free(bytes);
  return leaving_bytes() != 0;
}

void overflow::keep_headroom() {
  const auto headroom = headroom_of(tiers_.memory().capacity());
  // It waits until half is used, so that each offer has more than a block or two.
  if (has_members() && !tiers_.memory().has_room(headroom / 2))
    pass_until_free(headroom);
}

/// What goes to a member that has fallen silent is not waited for.
std::uint64_t overflow::leaving_bytes() const {
  std::uint64_t total = 0;
  for (const auto& [link, bytes] : leaving_)
    total += now_ < members_.all().at(link).heard_at + longest_wait ? bytes : 0;
  return total;
}

void overflow::pass_until_free(std::uint64_t bytes) {
  auto& memory = tiers_.memory();
  // Stores need room that is not held, even if a member never answers.
  while (!has_stopped_ && memory.held_bytes() < memory.capacity() / 2) {
    const auto coming = memory.capacity() - memory.used_bytes() + leaving_bytes();
    const auto victim = coming < bytes ? memory.victim() : std::nullopt;
    const auto chosen = victim ? choose_target(memory.bytes_of(*victim)) : std::nullopt;
    if (!chosen)
      return;
    const auto blocks = take_coldest(*chosen, std::min(bytes - coming, chosen->max_bytes));
    const auto link = chosen->to->who.link;
    const auto done = [this, link](std::span<const handovers::offered_block> offered) {
      for (const auto& each : offered) {
        if ((leaving_[link] -= tiers_.memory().bytes_of(each.block)) == 0)
          leaving_.erase(link);
        // A load that has used it since may have been told to come here for it.
        if (each.outcome != peers::taken::no && tiers_.idle().stamp(each.block) == each.stamp)
          tiers_.give_away(each.block);
      }
    };
    offers_.offer(*chosen->to, peers::motive::full, chosen->bar_ms, blocks, done, now_);
    for (const auto block : blocks) {
      leaving_[link] += memory.bytes_of(block);
      memory.drop(block);
    }
    if (blocks.empty())
      return;
  }
}

std::optional<overflow::target> overflow::choose_target(std::uint64_t block_bytes) {
  target roomiest;
  target coldest{.max_idle = {}};
  for (auto& [link, each] : members_.all()) {
    if (!each.takes_blocks() || now_ < each.avoid_until || each.window() == 0 ||
        (each.offers != 0 && now_ >= each.heard_at + longest_wait))
      continue;
    if (const auto room = each.room(headroom_of(each.report->memory_bytes));
        room >= block_bytes && room > roomiest.max_bytes)
      roomiest = {&each, room};
    if (const auto idle = members_.idle_time(each, now_); idle > coldest.max_idle)
      coldest = {&each, each.window(), idle};
  }
  if (roomiest.to != nullptr) {
    roomiest.max_bytes =
        std::min(roomiest.max_bytes / block_bytes * block_bytes, roomiest.to->window());
    return roomiest;
  }
  if (now_ >= own_idle_.first)
    own_idle_ = {now_ + std::chrono::milliseconds{1}, tiers_.idle().median()};
  coldest.bar_ms = static_cast<std::uint32_t>(
      std::min<std::uint64_t>(colder_factor * (own_idle_.second + std::uint64_t{1}), UINT32_MAX));
  if (coldest.max_idle <= std::chrono::milliseconds{coldest.bar_ms})
    return std::nullopt;
  return coldest;
}

/// A block that a slower tier has is not lost by its eviction.
bool overflow::is_worth_passing(block_id block, const target& chosen) const {
  const auto& memory = tiers_.memory();
  return memory.state(block) == block_state::whole && !memory.is_held(block) &&
         !memory.is_doomed(block) &&
         std::chrono::milliseconds{tiers_.idle().of(block)} < chosen.max_idle &&
         std::ranges::all_of(tiers_.slow(), [&](const slow_tier& tier) {
           return tier.state(memory.key_of(block)) == block_state::absent;
         });
}

/// The policy's next victims, each with the ancestors that would follow it. They are held.
std::vector<block_id> overflow::take_coldest(const target& chosen, std::uint64_t bytes) {
  auto& memory = tiers_.memory();
  std::vector<block_id> blocks;
  std::uint64_t taken = 0;
  const auto wants_more = [&] { return taken < bytes && blocks.size() < handovers::max_blocks; };
  for (auto leaf = memory.victim(); leaf && wants_more() && is_worth_passing(*leaf, chosen);
       leaf = memory.victim()) {
    const auto idle = tiers_.idle().of(*leaf);
    auto block = *leaf;
    do {
      memory.hold(blocks.emplace_back(block));
      taken += memory.bytes_of(block);
      block = memory.parent_of(block);
    } while (wants_more() && memory.children_of(block) == 1 && is_worth_passing(block, chosen) &&
             tiers_.idle().of(block) >= idle / 2);
  }
  std::ranges::reverse(blocks);
  return blocks;
}

} // namespace towpath::kv
