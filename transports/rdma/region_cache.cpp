#include <towpath/transports/rdma/region_cache.hpp>

#include <towpath/core/fail.hpp>

#include <algorithm>

namespace towpath::rdma {
namespace {

constexpr std::size_t max_kept = 256;

// A dma-buf keeps freed memory from the GPU's next allocation, so this is short.
constexpr auto sweep_interval = std::chrono::milliseconds{100};

/// The allocation that all of `memory` lies in. PyTorch's expandable segments are many allocations
/// side by side, of which any may be replaced.
result<gpu::allocation> allocation_around(gpu::port& holder, std::span<const std::byte> memory) {
  const auto start = gpu::address_of(memory.data());
  TOWPATH_TRY(whole, holder.hardware().allocation_of(start));
  if (!whole.covers(start, memory.size()))
    return fail(errc::not_found, "the memory lies in several allocations");
  return whole;
}

} // namespace

result<std::shared_ptr<region>> region_cache::of_host(std::span<std::byte> memory, unsigned access,
                                                      card_set wanted) {
  const auto start = gpu::address_of(memory.data());
  std::unique_lock lock{mutex_};
  held_.remove_if([](const host_entry& each) { return each.keys.expired(); });
  for (const auto& each : held_)
    if (each.access == access && (wanted & ~each.cards).none() &&
        each.extent.covers(start, memory.size()))
      if (auto shared = each.keys.lock())
        return shared;
  lock.unlock();
  TOWPATH_TRY(made, region::create(cards_, memory, access, nullptr, wanted));
  lock.lock();
  held_.push_back({made, {start, memory.size()}, access, wanted});
  return made;
}

result<std::shared_ptr<region>>
region_cache::of_allocation(const std::shared_ptr<gpu::port>& holder,
                            std::span<const std::byte> memory, unsigned access) {
  TOWPATH_TRY(whole, allocation_around(*holder, memory));
  if (auto known = find(*holder, whole.id, access))
    return known;
  TOWPATH_TRY(made, region::create(cards_, {gpu::pointer_to(whole.start), whole.size}, access,
                                   &holder->hardware()));
  // Declared before the lock, since deregistering is slow.
  std::list<gpu_entry> evicted;
  const std::lock_guard lock{mutex_};
  if (!timer_started_)
    timer_.start("towpath-rdma-mr", [this] { drop_freed(); });
  timer_started_ = true;
  if (kept_.size() == max_kept)
    evicted.splice(evicted.end(), kept_, kept_.begin());
  kept_.push_back({holder, whole, access, made});
  timer_.wake_by(steady_clock::now() + sweep_interval);
  return made;
}

bool region_cache::has(gpu::port& holder, std::span<const std::byte> memory, unsigned access) {
  const auto whole = allocation_around(holder, memory);
  return whole && find(holder, whole->id, access);
}

std::shared_ptr<region> region_cache::find(const gpu::port& holder, std::uint64_t id,
                                           unsigned access) {
  const std::lock_guard lock{mutex_};
  const auto found = std::ranges::find_if(kept_, [&](const gpu_entry& each) {
    return each.holder.get() == &holder && each.whole.id == id && each.access == access;
  });
  if (found == kept_.end())
    return nullptr;
  kept_.splice(kept_.end(), kept_, found);
  return found->keys;
}

void region_cache::drop_freed() {
  std::unique_lock lock{mutex_};
  // The driver is asked without the lock, and what is freed is deregistered as this copy ends.
  auto freed = kept_;
  lock.unlock();
  freed.remove_if([](const gpu_entry& each) {
    const auto now = each.holder->hardware().allocation_of(each.whole.start);
    return now && now->id == each.whole.id;
  });
  const std::lock_guard relocked{mutex_};
  kept_.remove_if([&](const gpu_entry& each) {
    return std::ranges::count(freed, each.keys, &gpu_entry::keys) != 0;
  });
  if (!kept_.empty())
    timer_.wake_by(steady_clock::now() + sweep_interval);
}

} // namespace towpath::rdma
