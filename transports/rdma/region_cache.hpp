#pragma once

#include <towpath/core/gpu/port.hpp>
#include <towpath/core/os/timer_thread.hpp>
#include <towpath/transports/rdma/region.hpp>

#include <list>

namespace towpath::rdma {

/// Registers callers' tensors, which takes milliseconds, as rarely as is safe. Thread-safe.
///
/// A registration leads to the pages that its memory had when it was made. Nothing tells us of a
/// munmap, so one of host memory is shared only while a caller still holds it. A GPU's allocation
/// has an id that is never reused, so its registration is kept for as long as that id is there.
class region_cache {
public:
  explicit region_cache(card_list cards) : cards_(std::move(cards)) {}

  result<std::shared_ptr<region>> of_host(std::span<std::byte> memory, unsigned access,
                                          card_set wanted);

  /// Registers all of the GPU's allocation that `memory` lies in. Fails if there is no such one.
  result<std::shared_ptr<region>> of_allocation(const std::shared_ptr<gpu::port>& holder,
                                                std::span<const std::byte> memory, unsigned access);

  /// Whether `of_allocation` would return at once.
  bool has(gpu::port& holder, std::span<const std::byte> memory, unsigned access);

private:
  struct host_entry {
    std::weak_ptr<region> keys;
    /// The region's, which can be compared without owning it.
    gpu::allocation extent;
    unsigned access;
    card_set cards;
  };

  struct gpu_entry {
    std::shared_ptr<gpu::port> holder;
    gpu::allocation whole;
    unsigned access;
    std::shared_ptr<region> keys;
  };

  std::shared_ptr<region> find(const gpu::port& holder, std::uint64_t id, unsigned access);
  void drop_freed();

  card_list cards_;
  std::mutex mutex_;
  std::list<host_entry> held_;
  /// The least recently used first.
  std::list<gpu_entry> kept_;
  bool timer_started_ = false;
  /// Last, so that it stops first.
  timer_thread timer_;
};

} // namespace towpath::rdma
