#include <towpath/kv/leader/placement/intake.hpp>

#include <towpath/core/os/memory_reserve.hpp>

namespace towpath::kv {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_jobs = 1024;
constexpr std::size_t max_early_children = 4096;

// Longer than the sender waits, which then tries elsewhere.
constexpr duration longest_step = 5s;
constexpr std::uint64_t min_bytes_per_second = 2 * mib;

// No block is older, and a time this far back still fits every clock.
constexpr std::uint64_t max_age_ms = std::chrono::milliseconds{std::chrono::years{20}}.count();

} // namespace

void intake::on_offer(const member& from, peers::offer content, time_point now) {
  const auto count = content.keys.size();
  job work{from,
           std::move(content),
           now,
           config_.wall_clock(),
           std::vector<peers::taken>(count),
           std::vector<block_id>(count)};
  if (jobs_.size() < max_jobs && check_memory_reserve())
    claim_blocks(work);
  auto claimed = work.blocks;
  std::erase(claimed, no_block);
  if (claimed.empty())
    return answer_(from.link, {work.content.number, std::move(work.outcomes)});
  jobs_.emplace(out_.locate(tiers_.take_order(std::move(claimed))), std::move(work));
}

bool intake::make_room(const peers::offer& content, bool may_evict) {
  const auto& memory = tiers_.memory();
  const auto bytes = footprint(content.space.block_bytes);
  // The node's own clients come first.
  if (memory.held_bytes() + bytes > memory.capacity() / 2)
    return false;
  if (bytes > memory.allowance(content.space) && content.why != peers::motive::hot)
    return false;
  const auto reserve = content.why == peers::motive::full ? headroom_of(memory.capacity()) : 0;
  return (may_evict || memory.has_room(bytes + reserve)) &&
         tiers_.make_room(content.space, bytes, true) == room::made;
}

void intake::claim_blocks(job& work) {
  auto& memory = tiers_.memory();
  const auto& content = work.content;
  // Held for the pass, so that making room for one block cannot evict another of the offer.
  auto held = memory.find_all(content.keys);
  std::erase(held, no_block);
  for (const auto block : held)
    memory.hold(block);
  const bool may_evict =
      content.why == peers::motive::hot || tiers_.idle().median() > content.bar_ms;
  const auto space = memory.namespaces().enter(content.space);
  bool has_room = true;
  for (std::size_t at = 0; at < content.keys.size(); ++at) {
    const auto& key = content.keys[at];
    if (tiers_.holds(key)) {
      work.outcomes[at] = peers::taken::had_it;
    } else if (memory.find(key) == no_block &&
               (has_room = has_room && make_room(content, may_evict))) {
      const auto block = work.blocks[at] = tiers_.insert(key, space, work.began_at);
      memory.claim(block, all_cells(content.space));
      link(key, block, content.parents[at]);
    }
  }
  memory.namespaces().leave(space);
  for (const auto block : held)
    memory.drop(block);
}

void intake::link(const block_key& key, block_id block, const block_key& parent) {
  auto& memory = tiers_.memory();
  while (const auto early = early_children_.extract(key))
    if (const auto child = memory.find(early.mapped()); child != no_block)
      memory.adopt(child, block);
  if (parent == block_key{})
    return;
  if (const auto above = memory.find(parent); above != no_block)
    return memory.adopt(block, above);
  if (early_children_.size() == max_early_children)
    early_children_.clear();
  early_children_.emplace(parent, key);
}

void intake::on_located(std::uint64_t number, location_list locations, time_point now) {
  const auto found = jobs_.find(number);
  if (found == jobs_.end())
    return;
  const auto& work = found->second;
  const auto& offered = work.content.locations;
  location_list remote{offered.owner};
  auto extents = offered.extents.begin();
  for (std::size_t at = 0; at < work.blocks.size(); extents += offered.locations[at++].extents)
    if (work.blocks[at] != no_block) {
      remote.locations.push_back(offered.locations[at]);
      remote.extents.insert(remote.extents.end(), extents, extents + offered.locations[at].extents);
    }
  const auto bytes = work.content.space.block_bytes;
  const std::chrono::seconds copying{remote.locations.size() * bytes / min_bytes_per_second};
  reads_.push_back({number, work.from, bytes, std::move(remote), std::move(locations),
                    now + longest_step + copying});
}

void intake::on_read(std::uint64_t number, const result<std::size_t>& current, time_point now) {
  auto& work = jobs_.at(number);
  if (!current || members_.find(work.from.link) == nullptr)
    return end(number, current.error().message);
  work.current = *current;
  work.deadline = now + longest_step;
  members_.send(work.from.link, peers::copied{work.content.number});
}

void intake::on_confirm(channel_id link, const peers::confirm& message) {
  const auto found = std::ranges::find_if(jobs_, [&](const auto& each) {
    const auto& work = each.second;
    return work.from.link == link && work.content.number == message.number &&
           work.deadline != never;
  });
  if (found == jobs_.end())
    return;
  if (message.ages_ms.size() == found->second.blocks.size())
    commit(found->second, message.ages_ms);
  end(found->first, {});
}

void intake::commit(job& work, std::span<const std::uint64_t> ages_ms) {
  const auto& content = work.content;
  const std::size_t cells = content.space.cells;
  const auto purged_at = purges_.last_purge_of(content.space);
  std::size_t read = 0;
  for (std::size_t at = 0; at < work.blocks.size(); ++at) {
    if (work.blocks[at] == no_block || read++ >= work.current ||
        ages_ms[at] == peers::confirm::gone)
      continue;
    // The age is from after the job began, so this makes the block older if anything. Both clocks
    // count in milliseconds, and so one more.
    const std::chrono::milliseconds age{std::min(ages_ms[at], max_age_ms) + 1};
    if (work.began - age <= purged_at ||
        !tiers_.memory().commit(work.blocks[at], all_cells(content.space),
                                std::span{content.checksums}.subspan(at * cells, cells),
                                std::min(work.began_at, config_.wall_clock()) - age))
      continue;
    work.outcomes[at] = peers::taken::stored;
    ++counters_.received_blocks;
    counters_.received_bytes += content.space.block_bytes;
    tiers_.idle().set(work.blocks[at], content.idle_ms[at]);
  }
  show_to_policies(work);
}

/// Policies and slow tiers take one chain at a time.
void intake::show_to_policies(const job& work) {
  const auto& content = work.content;
  for (std::size_t first = 0, end = 0; first < content.keys.size(); first = end) {
    for (end = first + 1;
         end < content.keys.size() && content.parents[end] == content.keys[end - 1];)
      ++end;
    const auto keys = std::span{content.keys}.subspan(first, end - first);
    tiers_.memory().use(
        {use_kind::repeat, keys, std::span{work.blocks}.subspan(first, end - first)});
    if (!tiers_.slow().empty())
      tiers_.write_behind({{keys.begin(), keys.end()}, {content.parents[first]}, 1},
                          use_kind::repeat);
  }
}

void intake::end(std::uint64_t number, std::string problem) {
  auto work = std::move(jobs_.extract(number).mapped());
  for (std::size_t at = 0; at < work.blocks.size(); ++at) {
    if (work.blocks[at] == no_block)
      continue;
    if (work.outcomes[at] != peers::taken::stored)
      tiers_.memory().remove(work.blocks[at]);
    tiers_.memory().drop(work.blocks[at]);
  }
  tiers_.signal_room();
  answer_(work.from.link, {work.content.number, std::move(work.outcomes), std::move(problem)});
}

/// A job whose read is under way keeps its blocks until that has ended.
void intake::on_member_lost(channel_id link) {
  for (auto next = jobs_.begin(); next != jobs_.end();)
    if (const auto each = next++; each->second.from.link == link && each->second.deadline != never)
      end(each->first, {});
}

void intake::advance(time_point now) {
  for (auto next = jobs_.begin(); next != jobs_.end();)
    if (const auto each = next++; now >= each->second.deadline)
      end(each->first, "the confirmation did not come in time");
}

time_point intake::next_wakeup() const {
  auto next = never;
  for (const auto& [number, work] : jobs_)
    next = std::min(next, work.deadline);
  return next;
}

void intake::audit(std::map<block_id, std::uint32_t>& holds) const {
  for (const auto& [number, work] : jobs_)
    for (const auto block : work.blocks)
      if (block != no_block)
        ++holds[block];
}

} // namespace towpath::kv
