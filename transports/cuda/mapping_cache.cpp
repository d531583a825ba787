#include <towpath/transports/cuda/mapping_cache.hpp>

#include <towpath/core/fail.hpp>

#include <algorithm>
#include <utility>

namespace towpath::cuda {
namespace {

constexpr std::size_t max_entries = 256;

} // namespace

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
    if (!timer_started_)
      timer_.start("towpath-ipc", [this] { expire(); });
    timer_started_ = true;
    TOWPATH_TRY(mapped, into.open_shared(wanted.handle));
    entries_.push_back({&into, wanted, mapped});
    timer_.wake_by(steady_clock::now() + idle_time_);
  }
  entries_.back().expires = steady_clock::now() + idle_time_;
  return entries_.back().mapped;
}

void mapping_cache::expire() {
  // Declared before the lock: closing can wait for the GPU, and must hold up no copy.
  std::list<entry> closing;
  const std::lock_guard lock{mutex_};
  while (!entries_.empty() && entries_.front().expires <= steady_clock::now())
    closing.splice(closing.end(), entries_, entries_.begin());
  if (!entries_.empty())
    timer_.wake_by(entries_.front().expires);
}

} // namespace towpath::cuda
