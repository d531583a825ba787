#pragma once

#include <towpath/core/gpu/device.hpp>
#include <towpath/core/os/timer_thread.hpp>
#include <towpath/core/time.hpp>

#include <list>
#include <mutex>

namespace towpath::cuda {

/// An allocation on a peer's GPU, as a tensor's key names it.
struct peer_allocation {
  std::uint64_t process = 0;
  /// In that process.
  std::uint64_t start = 0;
  std::uint64_t size = 0;
  std::vector<std::byte> handle;

  bool operator==(const peer_allocation&) const = default;
};

/// The allocations of peers that are open here. Opening takes far longer than a copy, but what is
/// open stays allocated, so each is closed once it has not been used for `idle_time`. Thread-safe.
class mapping_cache {
public:
  explicit mapping_cache(duration idle_time) : idle_time_(idle_time) {}

  result<gpu::memory> open(gpu::device& into, const peer_allocation& wanted);

private:
  struct entry {
    gpu::device* holder;
    peer_allocation name;
    gpu::memory mapped;
    time_point expires;
  };

  void expire();

  duration idle_time_;
  std::mutex mutex_;
  /// The least recently used first.
  std::list<entry> entries_;
  bool timer_started_ = false;
  /// Last, so that it stops first.
  timer_thread timer_;
};

} // namespace towpath::cuda
