// How the publisher's puts wait for the pool, and give it up to other work.

#include <towpath/relay/publisher.hpp>

#include <towpath/core/os/resources.hpp>

#include <algorithm>
#include <cstring>

namespace towpath::detail::relay {
namespace {

// A receiver that is merely busy comes sooner, so a full pool still holds its sender back.
constexpr duration idle_credit_time = std::chrono::seconds{1};

} // namespace

void publisher::enter_window(put& work) {
  auto& window = windows_.try_emplace(work.order.ranks, pool_.memory()).first->second;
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
  serve_queues();
  if (!queued_.empty() && now >= next_yield_) {
    next_yield_ = now + idle_credit_time;
    yield_idle_credit(now);
    serve_queues();
  }
  return queued_.empty() ? never : next_yield_;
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

void publisher::yield_idle_credit(time_point now) {
  std::set<std::vector<std::uint32_t>> waiting;
  for (const auto id : queued_) {
    // One that needs its credit back may also take it from later puts for its own ranks.
    const auto found = puts_.find(id);
    const bool is_new_put = found != puts_.end() && !found->second.has_room;
    waiting.insert(is_new_put ? found->second.order.ranks : std::vector<std::uint32_t>{});
  }
  for (auto& [id, work] : puts_) {
    const auto& own = work.order.ranks;
    const auto is_for_others = [&own](const auto& ranks) {
      return std::ranges::find_first_of(ranks, own) == ranks.end();
    };
    const bool is_idle = work.window && work.credit && !work.staging && !work.reads_the_pool() &&
                         now - work.credited_at >= idle_credit_time;
    if (!is_idle || std::ranges::none_of(waiting, is_for_others))
      continue;
    if (work.order.stage)
      move_out_of_pool(work);
    else
      work.leave_the_pool();
  }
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
