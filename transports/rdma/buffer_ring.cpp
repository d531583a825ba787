#include <towpath/transports/rdma/buffer_ring.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/rdma/topology.hpp>

#include <algorithm>

#include <sys/mman.h>

namespace towpath::rdma {
namespace {

// A card of 400 Gb/s takes 0.6 ms for this much, which covers a thread that is late to refill it.
constexpr std::uint64_t usual_ring_bytes = 32 * mib;
constexpr std::uint64_t smallest_ring_bytes = mib;
constexpr std::uint64_t guard_bytes = 256 * kib;

// A GPU takes checksums only of records that are aligned, and cards are fastest with whole lines.
constexpr std::uint64_t buffer_alignment = 256;

constexpr auto pause_after_a_full_gpu = std::chrono::seconds{60};

constexpr unsigned ring_access = IBV_ACCESS_LOCAL_WRITE | relaxed_ordering;

std::uint64_t size_for(std::uint64_t least, std::uint64_t usual) {
  return round_up(std::max(least, usual), smallest_ring_bytes);
}

} // namespace

result<std::unique_ptr<buffer_ring>> buffer_ring::create(const card_list& cards, const place& where,
                                                         std::uint64_t size) {
  auto made = std::make_unique<buffer_ring>();
  made->where_ = where;
  auto* hardware = where.packer ? &where.packer->hardware() : nullptr;
  const auto own_bytes = hardware == nullptr ? size : 0;
  TOWPATH_TRY(memory, mapping::anonymous(own_bytes + guard_bytes));
  made->host_memory_ = std::move(memory);
  auto* start = made->host_memory_.data();
  ::madvise(start, own_bytes + guard_bytes, MADV_HUGEPAGE);
  // After a fork, an older kernel would give this process other pages than the card has.
  ::madvise(start, own_bytes + guard_bytes, MADV_DONTFORK);
  TOWPATH_TRY(guards, region::create(cards, {start + own_bytes, guard_bytes}, ring_access));
  made->guards_ = guards;
  if (hardware != nullptr) {
    auto taken = where.on_gpu ? hardware->allocate(size) : hardware->allocate_pinned(size);
    if (!taken)
      return error{errc::overloaded, taken.error().message};
    made->gpu_memory_ = std::move(*taken);
    start = gpu::pointer_to(made->gpu_memory_.start);
  }
  TOWPATH_TRY(bytes,
              region::create(cards, {start, size}, ring_access, where.on_gpu ? hardware : nullptr));
  made->bytes_ = bytes;
  if (hardware != nullptr)
    bytes->distances = guards->distances = distances_to(cards, *hardware);
  return made;
}

std::byte* buffer_ring::claim(std::uint64_t size) {
  const auto capacity = this->size();
  // Small transfers keep to the start of the ring, which is then in the cache.
  auto start = claimed_.empty() ? 0 : round_up(head_, buffer_alignment);
  if (start % capacity + size > capacity)
    start = round_up(start, capacity);
  if (!claimed_.empty() && start + size - claimed_.front() > capacity)
    return nullptr;
  claimed_.push_back(start);
  head_ = start + size;
  return bytes_->memory.data() + start % capacity;
}

result<std::shared_ptr<buffer_ring>> ring_pool::take(buffer_ring::place where,
                                                     std::uint64_t least) {
  if (auto kept = take_idle(where, least))
    return lend(std::move(kept));
  if (where.on_gpu) {
    if (auto made = make_on_gpu(where, least))
      return lend(std::move(*made));
    where.on_gpu = false;
    if (auto kept = take_idle(where, least))
      return lend(std::move(kept));
  }
  TOWPATH_TRY(made, make_on_host(where, least));
  return lend(std::move(made));
}

bool ring_pool::may_reach(const gpu::port& target) {
  const std::lock_guard lock{mutex_};
  return steady_clock::now() >= direct_after_[&target];
}

std::unique_ptr<buffer_ring> ring_pool::take_idle(const buffer_ring::place& where,
                                                  std::uint64_t least) {
  std::unique_lock lock{mutex_};
  const auto found =
      std::ranges::find_if(idle_, [&](const auto& each) { return each->where() == where; });
  if (found == idle_.end())
    return nullptr;
  auto ring = std::move(*found);
  idle_.erase(found);
  lock.unlock();
  // One that is too small is freed, and the caller makes a larger one in its place.
  return ring->size() >= least ? std::move(ring) : nullptr;
}

result<std::unique_ptr<buffer_ring>> ring_pool::make_on_gpu(const buffer_ring::place& where,
                                                            std::uint64_t least) {
  if (!may_reach(*where.packer))
    return fail(errc::not_implemented, "GPUDirect has failed before");
  // Between two processors, a card reaches a GPU slowly if at all.
  auto made = std::ranges::min(distances_to(cards_, where.packer->hardware())) == across_numa_nodes
                  ? fail(errc::not_implemented, "no card is on the GPU's NUMA node")
                  : buffer_ring::create(cards_, where, size_for(least, usual_ring_bytes));
  if (made)
    return made;
  note_warning("rdma_degraded", "GPUDirect",
               "RDMA reaches a GPU through pinned memory: " + made.error().message);
  const std::lock_guard lock{mutex_};
  // Each try that fails frees memory, which waits for the whole GPU.
  direct_after_[where.packer.get()] =
      made.error().code == errc::overloaded ? steady_clock::now() + pause_after_a_full_gpu : never;
  return made;
}

result<std::unique_ptr<buffer_ring>> ring_pool::make_on_host(const buffer_ring::place& where,
                                                             std::uint64_t least) {
  auto made = buffer_ring::create(cards_, where, size_for(least, usual_ring_bytes));
  if (made)
    return made;
  // Linux lets a process lock 8 MiB unless it is told otherwise.
  TOWPATH_TRY(small, buffer_ring::create(cards_, where, size_for(least, smallest_ring_bytes)));
  note_warning("rdma_degraded", "buffers",
               fmt::format("RDMA keeps only {} in flight: {}", format_size(small->size()),
                           made.error().message));
  return std::move(small);
}

std::shared_ptr<buffer_ring> ring_pool::lend(std::unique_ptr<buffer_ring> ring) {
  // The list's node is made now, since giving the ring back must not fail.
  const auto node = std::make_shared<std::list<std::unique_ptr<buffer_ring>>>();
  auto* lent = node->emplace_back(std::move(ring)).get();
  return {lent, [this, node](buffer_ring* used) {
            used->release_all();
            const std::lock_guard lock{mutex_};
            idle_.splice(idle_.begin(), *node);
          }};
}

} // namespace towpath::rdma
