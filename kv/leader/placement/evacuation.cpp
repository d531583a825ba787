#include <towpath/kv/leader/placement/evacuation.hpp>

#include <towpath/core/log.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/directory/directory_protocol.hpp>

namespace towpath::kv {
namespace {

constexpr int max_passes = 4;

// In a rolling restart, the node before this one may have become ready only a moment ago, and its
// first report may still be on its way.
constexpr duration time_for_newcomers = std::chrono::milliseconds{50};

// A member is given up after this many tries in a row have failed.
constexpr int max_failures = 2;

// Looking at a row costs much less than moving a block.
constexpr std::size_t rows_per_block = 8;

std::uint32_t mark_of(const block_key& key) {
  return static_cast<std::uint32_t>(tag_of(key)) | 1U;
}

bool is_usable(const neighbour& other) {
  return other.takes_blocks() && other.failures < max_failures;
}

} // namespace

void evacuation::begin(time_point deadline, std::function<void()> done, time_point now) {
  waiting_.push_back(std::move(done));
  if (waiting_.size() > 1)
    return;
  for (auto& [link, each] : members_.all())
    each.failures = 0;
  began_ = now;
  step_at_ = tiers_.memory().whole_blocks() != 0 ? now + time_for_newcomers : now;
  deadline_ = deadline;
  passes_ = 0;
  begin_pass();
}

void evacuation::begin_pass() {
  ++passes_;
  scan_at_ = 1;
  offered_in_pass_ = 0;
}

bool evacuation::is_left(block_id block) const {
  const auto& memory = tiers_.memory();
  return memory.state(block) == block_state::whole && !memory.is_doomed(block) &&
         (block >= offered_.size() || offered_[block] != mark_of(memory.key_of(block)));
}

void evacuation::mark(block_id block, bool is_offered) {
  offered_.ensure(block + std::size_t{1});
  offered_[block] = is_offered ? mark_of(tiers_.memory().key_of(block)) : 0;
}

/// The first pass starts from the chains' ends. The later ones take any block, since what is left
/// of a chain may have none.
void evacuation::find_leaves() {
  const auto& memory = tiers_.memory();
  const auto end = std::min(scan_at_ + config_.slice * rows_per_block, memory.id_limit());
  for (; scan_at_ < end; ++scan_at_)
    if ((passes_ > 1 || memory.children_of(scan_at_) == 0) && is_left(scan_at_))
      leaves_.emplace(memory.policy().rank(scan_at_), scan_at_);
  if (scan_at_ == memory.id_limit())
    scan_at_ = no_block;
}

/// Returns false if the pass has no more.
bool evacuation::next_chain() {
  if (leaves_.empty())
    return false;
  for (auto block = leaves_.top().second; is_left(block); block = tiers_.memory().parent_of(block))
    chain_.push_back(block);
  leaves_.pop();
  return true;
}

evacuation::target evacuation::choose_target(block_id block, time_point now) {
  target best;
  const auto bytes = tiers_.memory().bytes_of(block);
  for (auto& [link, each] : members_.all())
    if (const auto room = each.room(0); is_usable(each) && room >= bytes && room > best.max_bytes)
      best = {&each, room / bytes * bytes};
  if (best.to != nullptr)
    return best;
  best = {.max_bytes = UINT64_MAX, .bar_ms = tiers_.idle().of(block)};
  duration coldest = std::chrono::milliseconds{best.bar_ms};
  for (auto& [link, each] : members_.all())
    if (const auto idle = members_.idle_time(each, now); is_usable(each) && idle > coldest) {
      coldest = idle;
      best.to = &each;
    }
  return best;
}

/// Makes one offer, or passes over a slice of blocks that have no place. Returns false if it has to
/// wait for an answer, or the pass has no more.
bool evacuation::offer_some(time_point now) {
  std::vector<block_id> blocks;
  target chosen;
  std::uint64_t bytes = 0;
  for (std::size_t seen = 0; seen < config_.slice && (!chain_.empty() || next_chain()); ++seen) {
    if (chain_.empty())
      continue;
    const auto block = chain_.back();
    if (is_left(block) && blocks.empty()) {
      chosen = choose_target(block, now);
      // The answers to the offers under way may show more room.
      if (chosen.to != nullptr ? chosen.to->window() == 0 : under_way_ != 0)
        return false;
    }
    if (is_left(block) && chosen.to != nullptr) {
      if (bytes >= std::min(chosen.max_bytes, chosen.to->window()))
        break;
      mark(blocks.emplace_back(block), true);
      bytes += tiers_.memory().bytes_of(block);
    }
    chain_.pop_back();
  }
  if (blocks.empty() || chosen.to == nullptr)
    return !chain_.empty() || !leaves_.empty();
  under_way_ += blocks.size();
  offered_in_pass_ += blocks.size();
  const auto done = [this](std::span<const handovers::offered_block> offered) {
    under_way_ -= offered.size();
    step_at_ = std::min(step_at_, began_);
    for (const auto& each : offered)
      if (each.outcome == peers::taken::no)
        mark(each.block, false);
      else
        ++taken_;
  };
  offers_.offer(*chosen.to, peers::motive::drain, chosen.bar_ms, blocks, done, now);
  return true;
}

void evacuation::advance(time_point now) {
  if (now < next_wakeup())
    return;
  const auto can_take = [](const auto& each) { return is_usable(each.second); };
  if (now >= deadline_ || std::ranges::none_of(members_.all(), can_take))
    return end(now);
  step_at_ = now;
  if (scan_at_ != no_block)
    return find_leaves();
  if (offer_some(now))
    return;
  if (under_way_ != 0)
    step_at_ = never;
  else if (passes_ == max_passes || (offered_in_pass_ == 0 && passes_ > 1))
    end(now);
  else
    begin_pass();
}

time_point evacuation::next_wakeup() const {
  return waiting_.empty() ? never : std::min(deadline_, step_at_);
}

void evacuation::end(time_point now) {
  const auto blocks = tiers_.memory().whole_blocks();
  if (blocks != 0 && !members_.all().empty())
    log(taken_ < blocks && now >= deadline_ ? log_level::warning : log_level::info,
        "handed {} of {} blocks over to the other members in {}{}", std::min(taken_, blocks),
        blocks, format_duration(std::chrono::round<std::chrono::milliseconds>(now - began_)),
        taken_ >= blocks   ? ""
        : now >= deadline_ ? "; raise drain_timeout for the rest"
                           : "; no member had room or colder blocks for the rest");
  leaves_ = {};
  chain_.clear();
  for (const auto& done : std::exchange(waiting_, {}))
    done();
}

} // namespace towpath::kv
