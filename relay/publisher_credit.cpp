// How the publisher's puts wait for the pool, and give it up to other work.

#include <towpath/relay/publisher.hpp>

#include <towpath/core/os/resources.hpp>
#include <towpath/core/warnings.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

namespace towpath::detail::relay {
namespace {

// A receiver that is merely busy comes sooner, so a full pool still holds its sender back.
constexpr duration idle_credit_time = std::chrono::seconds{1};
constexpr duration probe_timeout = std::chrono::seconds{1};
// The next puts in line may be a frozen receiver's too.
constexpr duration time_between_yields = std::chrono::milliseconds{50};

} // namespace

void publisher::enter_window(put& work) {
  auto& window =
      windows_.try_emplace(work.order.ranks, pool_.memory(), pool_.capacity()).first->second;
  window.acquire(work.order.facts.id, std::min(work.size(), pool_.capacity()),
                 [this, &work](pool_share share) {
                   work.window = std::move(share);
                   ask_for_credit(work);
                 });
  // This keeps its place in the pool's queue ahead of the operations that start after it.
  window.settle();
}

void publisher::ask_for_credit(put& work) {
  const auto id = work.order.facts.id;
  if (!queued_.insert(id).second)
    return;
  // What is larger than the pool is read in place, and counts as all of it.
  pool_.acquire(id, std::min(work.size(), pool_.capacity()), [this, &work](pool_share credit) {
    queued_.erase(work.order.facts.id);
    if (work.window)
      work.credited_at = host_.time();
    work.credit = std::move(credit);
    work.has_room = true;
    advance(work);
  });
}

time_point publisher::settle(time_point now) {
  if (now >= next_look_)
    take_held_puts();
  watch_offers(now - slot_sender::look_period);
  serve_queues();
  if (!queued_.empty() && now >= next_yield_) {
    next_yield_ = now + (yield_idle_credit(now) ? time_between_yields : idle_credit_time);
    serve_queues();
  }
  // Work that waits for credit must hear at once of any that comes back.
  for (; !unwatched_.empty() && has_waiters(); serve_queues())
    watch_offers(never);
  next_look_ = slot_sender_->allow(free_credit(), now);
  return std::min(
      {queued_.empty() ? never : next_yield_, next_look_,
       unwatched_.empty() ? never : unwatched_.front().second + slot_sender::look_period});
}

/// None if a new put would have to wait, or might be refused.
std::optional<std::uint64_t> publisher::free_credit() const {
  if (has_waiters() || !operations_.has_room_for(slots_.size()))
    return std::nullopt;
  auto used = pool_.used();
  for (const auto& [ranks, window] : windows_)
    used = std::max(used, window.used());
  return pool_.capacity() - used;
}

bool publisher::has_waiters() const {
  return pool_.has_waiters() ||
         std::ranges::any_of(windows_, [](const auto& each) { return each.second.has_waiters(); });
}

void publisher::serve_queues() {
  // A put can end as it gets its credit, and then leaves room in its window.
  for (auto count = SIZE_MAX; count != puts_.size();) {
    count = puts_.size();
    for (auto next = windows_.begin(); next != windows_.end();) {
      next->second.settle();
      next = next->second.used() == 0 ? windows_.erase(next) : std::next(next);
    }
    pool_.settle();
  }
}

bool publisher::yield_idle_credit(time_point now) {
  std::set<std::vector<std::uint32_t>> waiting;
  for (const auto id : queued_) {
    // One that needs its credit back may also take it from later puts for its own ranks.
    const auto found = puts_.find(id);
    const bool is_new_put = found != puts_.end() && !found->second.has_room;
    waiting.insert(is_new_put ? found->second.order.ranks : std::vector<std::uint32_t>{});
  }
  bool any = false;
  for (auto& [id, work] : puts_) {
    const auto& own = work.order.ranks;
    const auto is_for_others = [&own](const auto& ranks) {
      return std::ranges::find_first_of(ranks, own) == ranks.end();
    };
    if (!work.credit || work.staging || std::ranges::none_of(waiting, is_for_others) ||
        !can_spare_credit(work, now))
      continue;
    if (work.order.stage) {
      move_out_of_pool(work);
    } else {
      work.leave_the_pool();
      any = true;
    }
  }
  return any;
}

bool publisher::can_spare_credit(put& work, time_point now) {
  if (work.in_slot())
    return can_spare_offered_credit(work, now);
  if (work.window) {
    evict_silent_readers(work, now);
    return !work.reads_the_pool() && now - work.credited_at >= idle_credit_time;
  }
  // With no window, later puts for the same receiver take the credit, and it may want them in
  // order. So only a put that is read in place can go, since it will not need its credit back.
  const auto is_stuck_in_place = [&](const auto& each) {
    return each.second.granted && !each.second.staged && is_silent(each.second.link, now);
  };
  return work.readers.size() + work.settled == work.order.receivers &&
         std::ranges::all_of(work.readers, is_stuck_in_place);
}

/// The same rules, for a put whose only reader is the one that may have claimed its slot.
bool publisher::can_spare_offered_credit(put& work, time_point now) {
  const auto seen = slots_.state(work.order.facts.id);
  const auto link = claimant(seen);
  const bool is_stuck = link && is_silent(*link, now);
  if (work.window ? now - work.credited_at < idle_credit_time : !is_stuck || work.order.stage)
    return false;
  return !work.order.stage ||
         ((is_stuck || seen.phase == slot_phase::offered) && leave_slot(work, seen));
}

void publisher::evict_silent_readers(put& work, time_point now) {
  for (auto& [key, each] : work.readers) {
    // A borrowed view is the pool's own pages, which nothing can replace.
    if (!each.staged || each.call || each.borrows() || !is_silent(each.link, now))
      continue;
    each.staged = false;
    each.evicted = true;
    each.exposed = nullptr;
  }
}

bool publisher::is_silent(link_id link, time_point now) {
  // A receiver of the first release answers no probe, and could not start its get again.
  const auto probe = probes_.find(link);
  if (probe == probes_.end())
    return false;
  if (probe->second == never) {
    probe->second = now;
    host_.post_frame(link, {frame_kind::notice, 0, encode(request{.wanted = verb::alive})});
  }
  if (now - probe->second < probe_timeout)
    return false;
  const auto rank = fmt::format("rank {}", receivers_.at(link).rank);
  note_warning("silent_receiver", rank,
               fmt::format("a receiver of {} is silent in mid-get, so its puts make room", rank));
  return true;
}

void publisher::move_out_of_pool(put& work) {
  const auto copy = std::make_shared<mapping>();
  run_for(
      work,
      [copy, memory = pool_.memory(), offset = work.credit->offset,
       size = work.size()](const gpu::stop_check&) {
        // Without the memory, the put stays where it is.
        if (auto made = mapping::anonymous(size); made && check_memory(size, "a staged copy")) {
          std::memcpy(made->data(), memory->bytes().data() + offset, size);
          *copy = std::move(*made);
        }
        return status{};
      },
      [copy](put& moved) {
        if (copy->data() == nullptr || moved.closing || moved.reads_the_pool())
          return;
        moved.own_copy = std::move(*copy);
        for (std::size_t index = 0; auto& each : moved.order.tensors)
          each = tensor_view::contiguous(moved.own_copy.data() + moved.offsets[index++], each.type,
                                         each.shape);
        moved.order.stage = false;
        moved.order.gpu = {};
        moved.leave_the_pool();
      });
}

} // namespace towpath::detail::relay
