#include <towpath/kv/leader/placement/handovers.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/warnings.hpp>

namespace towpath::kv {
namespace {

using namespace std::chrono_literals;

// An offer shares a link with the directory's questions, so it stays small.
constexpr std::size_t max_checksums_per_offer = 32768;

// A member has this long to answer, and the time that its bytes take on a slow network.
constexpr duration longest_silence = 2s;
constexpr std::uint64_t min_bytes_per_second = 8 * mib;

constexpr duration pause_after_refusal = 100ms;
constexpr duration pause_after_failure = 1s;
constexpr int max_doublings = 6;

} // namespace

void handovers::offer(neighbour& to, peers::motive why, std::uint32_t bar_ms,
                      std::span<const block_id> blocks, const callback& done, time_point now) {
  const auto& memory = tiers_.memory();
  while (!blocks.empty()) {
    const auto& space = memory.space_of(blocks[0]);
    const auto most = std::min({blocks.size(), max_blocks, max_checksums_per_offer / space.cells});
    std::size_t count = 1;
    while (count < most && &memory.space_of(blocks[count]) == &space)
      ++count;
    begin(to, {to.who.link, {.why = why, .bar_ms = bar_ms, .space = space}, {}, 0, done},
          blocks.first(count), now);
    blocks = blocks.subspan(count);
  }
}

void handovers::begin(neighbour& to, job work, std::span<const block_id> blocks, time_point now) {
  auto& memory = tiers_.memory();
  auto& content = work.content;
  for (const auto block : blocks) {
    memory.hold(block);
    work.blocks.push_back({block, tiers_.idle().stamp(block)});
    work.bytes += memory.bytes_of(block);
    content.keys.push_back(memory.key_of(block));
    content.parents.push_back(memory.key_of(memory.parent_of(block)));
    content.idle_ms.push_back(tiers_.idle().of(block));
    const auto cells = memory.checksums(block);
    content.checksums.insert(content.checksums.end(), cells.begin(), cells.end());
  }
  if (to.offers++ == 0)
    to.heard_at = now;
  to.offered_bytes += work.bytes;
  const auto number = content.number =
      out_.locate(tiers_.take_order({blocks.begin(), blocks.end()}));
  jobs_.emplace(number, std::move(work));
}

void handovers::on_located(std::uint64_t number, location_list locations) {
  auto& work = jobs_.at(number);
  work.content.locations = std::move(locations);
  members_.send(work.link, std::exchange(work.content, {.why = work.content.why}));
}

void handovers::on_copied(channel_id link, const peers::copied& message, time_point now) {
  peers::confirm answer{message.number};
  if (const auto found = jobs_.find(message.number);
      found != jobs_.end() && found->second.link == link) {
    members_.all().at(link).heard_at = now;
    const auto& memory = tiers_.memory();
    const auto wall_now = config_.wall_clock();
    for (const auto& each : found->second.blocks)
      answer.ages_ms.push_back(
          memory.state(each.block) == block_state::whole && !memory.is_doomed(each.block)
              ? std::max<std::int64_t>((wall_now - memory.written_at(each.block)).count(), 0)
              : peers::confirm::gone);
  }
  members_.send(link, answer);
}

void handovers::on_kept(channel_id link, const peers::kept& message, time_point now) {
  const auto found = jobs_.find(message.number);
  if (found == jobs_.end() || found->second.link != link)
    return;
  auto& blocks = found->second.blocks;
  for (std::size_t at = 0; at < std::min(blocks.size(), message.blocks.size()); ++at)
    blocks[at].outcome = std::min(message.blocks[at], peers::taken::stored);
  members_.all().at(link).heard_at = now;
  end(message.number, printable(message.problem), now);
}

void handovers::on_member_lost(channel_id link, time_point now) {
  for (auto next = jobs_.begin(); next != jobs_.end();)
    if (const auto each = next++; each->second.link == link)
      end(each->first, {}, now);
}

void handovers::end(std::uint64_t number, const std::string& problem, time_point now) {
  const auto work = std::move(jobs_.extract(number).mapped());
  const auto count = [&work](peers::taken outcome) {
    return std::ranges::count(work.blocks, outcome, &offered_block::outcome);
  };
  const auto why = work.content.why;
  (why == peers::motive::hot    ? counters_.copied_blocks
   : why == peers::motive::full ? counters_.passed_blocks
                                : counters_.handed_over_blocks) += count(peers::taken::stored);
  if (auto* to = members_.find(work.link)) {
    --to->offers;
    to->offered_bytes -= work.bytes;
    to->handed_at = now;
    // Offers that were under way together fail together, and count as one try.
    if (problem.empty())
      to->failures = 0;
    else if (to->offers == 0)
      ++to->failures;
    if (!problem.empty()) {
      ++counters_.failures;
      to->avoid_until = now + pause_after_failure * (1U << std::min(to->failures, max_doublings));
      note_warning(
          "handover_failed", to->who.address,
          fmt::format("{} could not take blocks from this node: {}", to->who.address, problem));
    } else if (count(peers::taken::no) != 0) {
      to->avoid_until = now + pause_after_refusal;
    }
  }
  work.done(work.blocks);
  for (const auto& each : work.blocks)
    tiers_.memory().drop(each.block);
  tiers_.signal_room();
}

time_point handovers::deadline_of(const job& work) const {
  const auto& to = members_.all().at(work.link);
  return to.heard_at + longest_silence +
         std::chrono::seconds{to.offered_bytes / min_bytes_per_second};
}

void handovers::advance(time_point now) {
  for (auto next = jobs_.begin(); next != jobs_.end();)
    if (const auto each = next++; now >= deadline_of(each->second))
      end(each->first, "it did not answer in time", now);
}

time_point handovers::next_wakeup() const {
  auto next = never;
  for (const auto& [number, work] : jobs_)
    next = std::min(next, deadline_of(work));
  return next;
}

void handovers::audit(std::map<block_id, std::uint32_t>& holds) const {
  for (const auto& [number, work] : jobs_)
    for (const auto& each : work.blocks)
      ++holds[each.block];
}

} // namespace towpath::kv
