// A slow tier's flushes and purges, and the blocks that a flush has to report as lost.

#include <towpath/kv/leader/slow_tier.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>

#include <algorithm>

namespace towpath::kv {

loss_group loss_group_of(const block_space& space) {
  constexpr std::size_t groups = 4093;
  const std::hash<std::string> hash;
  return loss_group{static_cast<std::uint16_t>(
      ((hash(space.model) * 31 + hash(space.revision)) * 31 + hash(space.tenant)) % groups)};
}

std::uint64_t slow_tier::begin_flush(const std::optional<purge_filter>& purge) {
  // There may be room by now for what had none.
  if (!purge && !left_out_.empty()) {
    std::vector<block_id> blocks;
    blocks.reserve(left_out_.size());
    for (const auto& [key, is_counted] : left_out_)
      blocks.push_back(memory_.find(key));
    admit_with_ancestors(blocks, false);
  }
  flushes_[++last_flush_] = {purge ? 0 : last_ticket_, last_order_, 0, purge};
  health_.retry_now();
  return last_flush_;
}

void slow_tier::send_flushes(std::vector<dispatch>& orders) {
  if (flushes_.empty() || count_in_flight(storage_verb::flush).first != 0)
    return;
  const auto is_due = [this](const flush_state& flush) {
    // A listing under way may bring more that the purge has to erase.
    return !(flush.purge && is_refreshing()) &&
           (writes_.empty() || writes_.front().ticket > flush.last_ticket) &&
           std::ranges::none_of(in_flight_, [&flush](const auto& each) {
             return each.second.verb == storage_verb::write &&
                    (each.first <= flush.last_order ||
                     each.second.jobs.front().ticket <= flush.last_ticket);
           });
  };
  bool any = false;
  for (auto& [number, flush] : flushes_)
    if (!flush.outcome && !flush.is_synced && is_due(flush)) {
      flush.own_order = last_order_ + 1;
      any = true;
    }
  if (any)
    send({.order = {storage_verb::flush}}, {}, orders);
}

/// Ends the flushes that began before `order` was sent, since the tier failed them a fresh try.
void slow_tier::fail_flushes(std::uint64_t order, storage_verb verb) {
  for (auto& [number, flush] : flushes_)
    if (!flush.outcome && order > flush.last_order &&
        (verb != storage_verb::write || flush.last_ticket != 0 || !health_.readable()))
      flush.outcome = health_.problem();
}

void slow_tier::end_flushes(std::uint64_t order) {
  for (auto& [number, flush] : flushes_) {
    if (flush.outcome || flush.own_order != order)
      continue;
    flush.is_synced = true;
    if (!flush.purge)
      flush.outcome = std::uint64_t{0};
  }
}

void slow_tier::send_purge(std::vector<dispatch>& orders) {
  for (auto& [number, flush] : flushes_)
    if (purge_order_ == 0 && flush.is_synced && !flush.outcome && flush.purge) {
      flush.own_order = purge_order_ = ++last_order_;
      orders.push_back({purge_order_, {.verb = storage_verb::purge, .filter = *flush.purge}});
    }
}

void slow_tier::end_purge(const storage_report& report) {
  counters_.failures += report.outcome ? 0 : 1;
  for (auto& [number, flush] : flushes_)
    if (!flush.outcome && flush.own_order == purge_order_)
      flush.outcome = report.outcome ? result<std::uint64_t>{report.purged}
                                     : about("the " + name() + " tier", report.outcome.error());
  purge_order_ = 0;
}

void slow_tier::give_up_purges(const error& reason) {
  for (auto& [number, flush] : flushes_)
    if (!flush.outcome && flush.purge)
      flush.outcome = reason;
}

bool slow_tier::should_spare(const block_key& key, bool patient) const {
  const bool waits_anyway = is_worth_waiting_for(patient);
  if (!waits_anyway && (flushes_.empty() || !is_worth_waiting_for(true)))
    return false;
  const auto block = index_.find(key);
  return index_.state(block) == block_state::being_stored &&
         (waits_anyway || std::ranges::any_of(flushes_, [&](const auto& each) {
            const auto& flush = each.second;
            return !flush.outcome && !flush.purge && tickets_[block] <= flush.last_ticket;
          }));
}

void slow_tier::leave_out(const block_key& key) {
  counters_.skipped_writes += left_out_.try_emplace(key, false).second ? 1 : 0;
  // Memory does not tell of the blocks that are removed, purged or expired.
  if (left_out_.size() > 2 * memory_.indexed_blocks() + 1024)
    std::erase_if(left_out_,
                  [this](const auto& each) { return memory_.find(each.first) == no_block; });
}

void slow_tier::note_no_room(const block_space& space, const std::string& reason) {
  no_room_ = fmt::format("the {} tier has no room for a block of {}, which takes {}: {}", name(),
                         quote(space.model), format_size(traits_.footprint(space)), reason);
  note_warning("tier_has_no_room", name(), no_room_);
}

void slow_tier::lose(const block_space& space, bool without_room) {
  auto& lost = losses_[loss_group_of(space)];
  ++lost.blocks;
  lost.bytes += space.block_bytes;
  lost.without_room += without_room ? 1 : 0;
}

void slow_tier::count_left_out() {
  // A write that has failed, or is about to, cannot be tried again once memory has evicted it.
  if (health_.failing()) {
    std::vector<job> unwritten;
    std::ranges::copy_if(writes_, std::back_inserter(unwritten),
                         [this](const job& write) { return !is_void(write); });
    for (const auto& [number, order] : in_flight_)
      if (order.verb == storage_verb::write)
        unwritten.insert(unwritten.end(), order.jobs.begin(), order.jobs.end());
    for (const auto& write : unwritten)
      if (index_.state(write.own) == block_state::being_stored &&
          memory_.find(index_.key_of(write.own)) == no_block) {
        lose(index_.space_of(write.own), false);
        remove_block(write.own);
        ++counters_.skipped_writes;
        ++unlogged_losses_;
      }
  }
  std::erase_if(left_out_,
                [this](const auto& each) { return memory_.find(each.first) == no_block; });
  // A tier that can take nothing fails every flush, and not only the first.
  for (auto& [key, is_counted] : left_out_)
    if (!std::exchange(is_counted, true) || !no_room_.empty())
      lose(memory_.space_of(memory_.find(key)), true);
  flushed_at_ = wall_clock_();
  if (const auto count = std::exchange(evicted_since_flush_, 0); count != 0)
    note_warning("evicted_before_flush", name(),
                 fmt::format("the {} tier evicted {} blocks that were stored since the last flush, "
                             "to make room for others; raise its size to keep them",
                             name(), count),
                 count);
}

} // namespace towpath::kv
