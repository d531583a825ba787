#include <towpath/transports/cuda/mapping_cache.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread.hpp>

#include <algorithm>

namespace towpath::cuda {
namespace {

constexpr std::size_t max_entries = 256;

} // namespace

mapping_cache::~mapping_cache() {
  {
    const std::lock_guard lock{mutex_};
    stopping_ = true;
  }
  changed_.notify_all();
  finish_thread(thread_);
}

result<gpu::memory> mapping_cache::open(gpu::device& into, const peer_allocation& wanted) {
  if (idle_time_ == duration{})
    return into.open_shared(wanted.handle);
  const std::lock_guard lock{mutex_};
  const auto found = std::ranges::find_if(
      entries_, [&](const entry& each) { return each.holder == &into && each.name == wanted; });
  if (found != entries_.end()) {
    entries_.splice(entries_.end(), entries_, found);
  } else {
    // The peer has freed whatever else it had at these addresses.
    entries_.remove_if([&](const entry& each) {
      return each.name != wanted && each.name.process == wanted.process &&
             each.name.start < wanted.start + wanted.size &&
             wanted.start < each.name.start + each.name.size;
    });
    if (entries_.size() == max_entries)
      entries_.pop_front();
    TOWPATH_TRY(mapped, into.open_shared(wanted.handle));
    entries_.push_back({&into, wanted, mapped});
    if (!thread_.joinable())
      thread_ = start_thread("towpath-ipc", [this] { expire(); });
    changed_.notify_all();
  }
  entries_.back().expires = steady_clock::now() + idle_time_;
  return entries_.back().mapped;
}

void mapping_cache::expire() {
  for (std::unique_lock lock{mutex_}; !stopping_;) {
    if (entries_.empty()) {
      changed_.wait(lock);
    } else if (const auto due = entries_.front().expires; steady_clock::now() < due) {
      changed_.wait_until(lock, due);
    } else {
      auto closing = std::move(entries_.front().mapped);
      entries_.pop_front();
      // Closing can wait for the GPU, and must hold up no copy.
      lock.unlock();
      closing = {};
      lock.lock();
    }
  }
}

} // namespace towpath::cuda
