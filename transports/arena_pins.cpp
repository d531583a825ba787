#include <towpath/transports/arena_pins.hpp>

#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>

#include <algorithm>

namespace towpath {
namespace {

using namespace std::chrono_literals;

// While the driver pins or unpins, the engine's own calls into it wait, and its lock is not fair.
// So there is a pause after each segment, which is longer if no request has needed the next.
constexpr duration short_pause = 100ms;
constexpr duration long_pause = 300ms;

} // namespace

arena_pins::arena_pins(std::span<std::byte> bytes, std::uint64_t segment_bytes)
    : bytes_(bytes), segment_bytes_(segment_bytes),
      segments_(divide_up(bytes.size(), segment_bytes)) {}

bool arena_pins::ask(gpu::port& way, std::size_t segment) {
  if (segment >= segments_.size())
    return false;
  if (segments_[segment].pinned)
    return true;
  // A forked child cannot use the driver, and may have inherited the lock while it was held.
  if (pid_t asked = 0; !process_.compare_exchange_strong(asked, ::getpid()) && asked != ::getpid())
    return false;
  const std::lock_guard lock{mutex_};
  if (!std::exchange(segments_[segment].wanted, true))
    wanted_.push_back(segment);
  if (!way_)
    way_ = way.shared_from_this();
  if (!busy_)
    schedule({}, &arena_pins::pin_one);
  return false;
}

void arena_pins::schedule(duration delay, void (arena_pins::*step)()) {
  busy_ = way_->later()(delay, [weak = weak_from_this(), step] {
    if (const auto self = weak.lock())
      (*self.*step)();
  });
}

void arena_pins::schedule_next() {
  busy_ = false;
  if (!released_ && pins_.size() < segments_.size())
    schedule(wanted_.empty() ? long_pause : short_pause, &arena_pins::pin_one);
}

std::size_t arena_pins::choose() {
  while (!wanted_.empty()) {
    const auto first = wanted_.front();
    wanted_.pop_front();
    if (!segments_[first].pinned)
      return first;
  }
  const auto unpinned = [](const segment_state& each) { return !each.pinned; };
  return std::ranges::find_if(segments_, unpinned) - segments_.begin();
}

void arena_pins::pin_one() {
  std::unique_lock lock{mutex_};
  const auto chosen = choose();
  if (released_ || chosen == segments_.size())
    return;
  // Requests that ask for it meanwhile need not put it in line again.
  segments_[chosen].wanted = true;
  lock.unlock();
  const auto rest = bytes_.subspan(chosen * segment_bytes_);
  auto pinned = way_->hardware().pin(
      {rest.data(), round_up(std::min(segment_bytes_, rest.size()), page_size)});
  if (!pinned)
    note_warning("pinning_failed", "",
                 "a GPU's transfers are staged until their memory can be pinned: " +
                     pinned.error().message);
  lock.lock();
  if (!pinned) {
    segments_[chosen].wanted = false;
    return schedule(retries_.next(), &arena_pins::end_pause);
  }
  pins_.push_back(std::move(*pinned));
  segments_[chosen].pinned = true;
  retries_.reset();
  schedule_next();
}

/// After a failure, only a request brings another try, so that an idle process makes none.
void arena_pins::end_pause() {
  const std::lock_guard lock{mutex_};
  busy_ = false;
  if (!wanted_.empty())
    schedule({}, &arena_pins::pin_one);
}

void arena_pins::release(std::shared_ptr<arena_pins> pins, shared_file memory) {
  if (pins->process_ == 0)
    return;
  if (pins->process_ != ::getpid()) {
    // The pins are the parent's, so a forked child must never end them.
    static std::atomic<std::shared_ptr<arena_pins>*> inherited;
    inherited = new std::shared_ptr{std::move(pins)};
    return;
  }
  std::unique_lock lock{pins->mutex_};
  pins->released_ = true;
  pins->memory_ = std::move(memory);
  lock.unlock();
  gpu::run_in_background({}, [pins = std::move(pins)] { pins->unpin_one(); });
}

void arena_pins::unpin_one() {
  std::unique_lock lock{mutex_};
  if (pins_.empty())
    return;
  auto last = std::move(pins_.back());
  pins_.pop_back();
  const bool more = !pins_.empty();
  lock.unlock();
  last = {};
  if (more)
    gpu::run_in_background(short_pause, [self = shared_from_this()] { self->unpin_one(); });
}

} // namespace towpath
