// The orders that the leader gives a slow tier, and what their reports lead to.

#include <towpath/kv/leader/slow_tier.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

using namespace std::chrono_literals;

// What a crash can lose of the writes that no flush has covered.
constexpr auto sync_delay = 100ms;

// After the first, loads no longer wait for the tier. After the second, nor does anything else.
constexpr auto longest_silence_for_loads = 5s;
constexpr auto longest_silence = 20s;

constexpr auto capacity_doubted_for = 10s;

constexpr std::uint64_t max_bytes_in_flight = 256 * mib;

// A small write costs a device about as much as this many bytes.
constexpr std::uint64_t min_bytes_per_write = 16 * kib;

} // namespace

std::vector<slow_tier::dispatch> slow_tier::take_orders(time_point now) {
  std::vector<dispatch> orders;
  refresh(orders, now);
  index_.take_changes();
  drop_void_writes();
  if (unlogged_losses_ != 0)
    note_warning("evicted_unwritten", name(),
                 fmt::format("memory evicts blocks before the {} tier has written them; raise "
                             "--memory or the tier's wait, or flush more often",
                             name()),
                 std::exchange(unlogged_losses_, 0));
  if (writes_.empty() && count_in_flight(storage_verb::write).first == 0)
    health_.clear_write_failure();

  if (!health_.readable()) {
    if (in_flight_.empty() && now >= health_.retry_at())
      send({.order = {listed_ ? storage_verb::sync : storage_verb::list}}, {}, orders);
    return orders;
  }
  while (!reads_.empty() && may_send(storage_verb::read))
    send_batch(storage_verb::read, orders);
  if (erasures_.size() > traits_.erasures_per_order) {
    if (count_in_flight(storage_verb::sync).first == 0)
      send({.order = {storage_verb::sync}}, {}, orders);
    return orders;
  }
  while (!writes_.empty() && may_send(storage_verb::write) &&
         (!health_.failing() ||
          (now >= health_.retry_at() && count_in_flight(storage_verb::write).first == 0)))
    send_batch(storage_verb::write, orders);
  send_flushes(orders);
  send_purge(orders);

  if (sync_at_ == never && (unsynced_ || !erasures_.empty() || capacity_ == 0))
    sync_at_ = now + (capacity_ == 0 ? duration{capacity_doubted_for} : sync_delay);
  if (now >= sync_at_ && count_in_flight(storage_verb::sync).first == 0)
    send({.order = {storage_verb::sync}}, {}, orders);
  return orders;
}

void slow_tier::drop_void_writes() {
  while (!writes_.empty() && is_void(writes_.front()))
    writes_.pop_front();
}

std::pair<std::size_t, std::uint64_t> slow_tier::count_in_flight(storage_verb verb) const {
  std::pair<std::size_t, std::uint64_t> total;
  for (const auto& [number, order] : in_flight_)
    if (order.verb == verb)
      total = {total.first + 1, total.second + order.bytes};
  return total;
}

/// A read that hangs keeps its destination, so reads may never have much of the memory tier.
std::uint64_t slow_tier::byte_limit(storage_verb verb) const {
  return std::min(max_bytes_in_flight,
                  verb == storage_verb::read ? memory_.capacity() / 4 : UINT64_MAX);
}

bool slow_tier::may_send(storage_verb verb) const {
  const auto [orders, bytes] = count_in_flight(verb);
  return orders == 0 || (orders < traits_.orders_in_flight && bytes < byte_limit(verb));
}

/// Takes jobs of one namespace from the front of a queue.
void slow_tier::send_batch(storage_verb verb, std::vector<dispatch>& orders) {
  const bool writing = verb == storage_verb::write;
  auto& queue = writing ? writes_ : reads_;
  const auto& space = index_.space_of(queue.front().own);
  const auto max_bytes = std::min(traits_.bytes_per_order, byte_limit(verb) / 2);
  dispatch next{.order = {.verb = verb, .space = space}};
  order_in_flight sent{verb};
  for (; !queue.empty() && &index_.space_of(queue.front().own) == &space; drop_void_writes()) {
    if (!sent.jobs.empty() && (sent.jobs.size() == traits_.blocks_per_order ||
                               sent.bytes + next.order.space.block_bytes > max_bytes))
      break;
    const auto work = queue.front();
    const auto key = index_.key_of(work.own);
    const auto in_memory = writing ? memory_.find(key) : work.into;
    if (writing &&
        (memory_.state(in_memory) != block_state::whole || memory_.space_of(in_memory) != space)) {
      // This may end the namespace, so the batch ends too.
      on_evicted(key);
      drop_void_writes();
      break;
    }
    queue.pop_front();
    if (writing) {
      tickets_[work.own] = 0;
      --queued_writes_;
      index_.hold(work.own);
      const auto cells = memory_.checksums(in_memory);
      next.order.checksums.insert(next.order.checksums.end(), cells.begin(), cells.end());
    }
    // A block can be written before its parent has come here, and a restart must still join them.
    const auto parent = index_.parent_of(work.own);
    const auto& parent_key = writing && parent == no_block
                                 ? memory_.key_of(memory_.parent_of(in_memory))
                                 : index_.key_of(parent);
    next.order.blocks.push_back({key, parent_key, index_.written_at(work.own), records_[work.own]});
    next.locate.push_back(in_memory);
    sent.jobs.push_back(work);
    sent.bytes += space.block_bytes;
  }
  if (!sent.jobs.empty())
    send(std::move(next), std::move(sent), orders);
}

void slow_tier::send(dispatch next, order_in_flight sent, std::vector<dispatch>& orders) {
  sent.verb = next.order.verb;
  const auto count =
      sent.verb == storage_verb::read ? 0 : std::min(erasures_.size(), traits_.erasures_per_order);
  next.order.erase.assign(erasures_.end() - static_cast<std::ptrdiff_t>(count), erasures_.end());
  erasures_.resize(erasures_.size() - count);
  unsynced_ = unsynced_ || count != 0;
  if (sent.verb == storage_verb::sync || sent.verb == storage_verb::flush) {
    unsynced_ = false;
    sync_at_ = never;
  }
  next.number = ++last_order_;
  in_flight_.emplace(next.number, std::move(sent));
  orders.push_back(std::move(next));
}

void slow_tier::on_report(std::uint64_t number, storage_report report, time_point now) {
  if (number == purge_order_)
    return end_purge(report);
  if (number == sharing_.order)
    return end_listing(std::move(report), now);
  const auto ended = std::move(in_flight_.extract(number).mapped());
  last_heard_ = now;
  silent_ = stalled_ = false;
  report.blocks.resize(ended.jobs.size());
  if (report.capacity > capacity_) {
    working_capacity_ = capacity_ = report.capacity;
    no_room_.clear();
  }

  // The leader sends nothing else until the tier is listed.
  if (report.outcome && ended.verb == storage_verb::list)
    restore(report.found);
  if (report.outcome) {
    health_.on_answer();
  } else {
    ++counters_.failures;
    unsynced_ = true;
    const auto& cause = report.outcome.error();
    const bool write_was_refused = ended.verb == storage_verb::write &&
                                   cause.code != errc::unreachable && cause.code != errc::timeout;
    health_.on_failure(cause, write_was_refused, now);
  }
  if (ended.verb == storage_verb::write)
    end_writes(ended, report, now);
  else
    end_reads(ended, report);
  if (!health_.readable())
    abandon_reads();
  if (!report.outcome) {
    fail_flushes(number, ended.verb);
    // A flush that began later is still owed its try.
    if (std::ranges::any_of(flushes_, [](const auto& each) { return !each.second.outcome; }))
      health_.retry_now();
  }
  end_flushes(number);
}

void slow_tier::end_writes(const order_in_flight& ended, const storage_report& report,
                           time_point now) {
  std::uint64_t homeless = 0;
  std::vector<block_key> homeless_keys;
  for (std::size_t at = 0; at < ended.jobs.size(); ++at) {
    const auto& work = ended.jobs[at];
    const auto outcome = report.blocks[at];
    const auto& space = index_.space_of(work.own);
    if (outcome == block_outcome::done) {
      mark_written(work.own, report.records[at]);
      ++counters_.written_blocks;
      // Until the next listing, the nodes that share a tier can together overfill it.
      if (is_shared() && (sharing_.written_bytes += traits_.footprint(space)) > size_ / 8)
        refresh_soon();
      no_room_.clear();
      unsynced_ = true;
      health_.on_written(std::max(space.block_bytes, min_bytes_per_write));
    } else if (outcome == block_outcome::unfit) {
      note_no_room(space, "its format cannot hold such a block");
      if (const auto& key = index_.key_of(work.own); memory_.find(key) != no_block) {
        leave_out(key);
      } else if (index_.state(work.own) != block_state::absent) {
        ++counters_.skipped_writes;
        lose(space, true);
      }
      remove_block(work.own);
    } else if (index_.state(work.own) != block_state::absent) {
      // Also if it was superseded, since it may have been stored again.
      if (outcome == block_outcome::no_room) {
        homeless += traits_.footprint(space);
        homeless_keys.push_back(index_.key_of(work.own));
      }
      tickets_[work.own] = work.ticket;
      writes_.insert(std::ranges::upper_bound(writes_, work.ticket, {}, &job::ticket), work);
      ++queued_writes_;
    }
    index_.drop(work.own);
  }
  if (homeless == 0)
    return;
  // Holes and part-filled pages take room that the index does not count. Each try makes it smaller,
  // so this ends, at the latest with the eviction of the blocks themselves.
  const auto used = std::min(index_.used_bytes(), working_capacity_);
  working_capacity_ = std::max(used - std::min(homeless, used), index_.held_bytes());
  capacity_doubted_at_ = now;
  evict_for(0);
  for (const auto& key : homeless_keys)
    if (index_.find(key) == no_block && memory_.find(key) != no_block)
      leave_out(key);
}

void slow_tier::end_reads(const order_in_flight& ended, const storage_report& report) {
  for (std::size_t at = 0; at < ended.jobs.size(); ++at) {
    const auto& work = ended.jobs[at];
    const std::size_t cells = index_.space_of(work.own).cells;
    const bool done = report.blocks[at] == block_outcome::done;
    counters_.read_blocks += done ? 1 : 0;
    const bool is_gone = report.blocks[at] == block_outcome::gone;
    if (is_gone && is_shared())
      refresh_soon();
    if (is_gone && sharing_.has_other_writers) {
      remove_block(work.own, miss_reason::evicted);
    } else if ((is_gone || report.blocks[at] == block_outcome::damaged) &&
               index_.state(work.own) == block_state::whole) {
      const auto count = ++counters_.checksum_failures;
      log(std::has_single_bit(count) ? log_level::warning : log_level::debug,
          "a block in the {} tier is damaged or gone, and was dropped; that makes {}", name(),
          count);
      remove_block(work.own, miss_reason::damaged);
    }
    end_read(work, done ? std::span{report.checksums}.subspan(at * cells, cells)
                        : std::span<const std::uint64_t>{});
  }
}

/// With no `checksums`, the read has failed.
void slow_tier::end_read(const job& read, std::span<const std::uint64_t> checksums) {
  const auto& space = memory_.space_of(read.into);
  bytes_to_read_ -= space.block_bytes;
  filling_[read.into] = false;
  if (checksums.empty())
    memory_.remove(read.into);
  else
    memory_.commit(read.into, all_cells(space), checksums, index_.written_at(read.own));
  memory_.drop(read.into);
  index_.drop(read.own);
}

/// Reads that are under way keep their bytes, but not their keys.
void slow_tier::abandon_reads() {
  for (const auto& read : std::exchange(reads_, {}))
    end_read(read, {});
  for (const auto& [number, order] : in_flight_)
    for (const auto& work : order.jobs)
      memory_.remove(work.into);
}

void slow_tier::pass_time(time_point now) {
  health_.set_awaited(false, now);
  if (in_flight_.empty())
    last_heard_ = now;
  stalled_ = now >= last_heard_ + longest_stall_;
  if (now > capacity_doubted_at_ + capacity_doubted_for)
    working_capacity_ = capacity_;
  if (!silent_ && now >= last_heard_ + longest_silence_for_loads) {
    silent_ = true;
    ++counters_.failures;
    health_.on_failure(fail(errc::timeout, "it has not answered for {}",
                            format_duration(longest_silence_for_loads)),
                       false, now);
    abandon_reads();
  }
  if (now >= last_heard_ + longest_silence)
    fail_flushes(UINT64_MAX, storage_verb::flush);
}

time_point slow_tier::next_wakeup() const {
  auto next = health_.wait_ends();
  if (may_refresh())
    next = std::min(next, sharing_.due == never ? time_point{} : sharing_.due);
  if (!in_flight_.empty() && !stalled_)
    next = std::min(next, last_heard_ + longest_stall_);
  if (!in_flight_.empty() && !silent_)
    next = std::min(next, last_heard_ + longest_silence_for_loads);
  if (!in_flight_.empty() &&
      std::ranges::any_of(flushes_, [](const auto& each) { return !each.second.outcome; }))
    next = std::min(next, last_heard_ + longest_silence);
  if (!health_.readable())
    return in_flight_.empty() ? std::min(next, health_.retry_at()) : next;
  if (health_.failing() && in_flight_.empty())
    next = std::min(next, health_.retry_at());
  return count_in_flight(storage_verb::sync).first == 0 ? std::min(next, sync_at_) : next;
}

} // namespace towpath::kv
