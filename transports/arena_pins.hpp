#pragma once

#include <towpath/core/backoff.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/transports/shared_file.hpp>

#include <atomic>
#include <deque>
#include <mutex>

#include <unistd.h>

namespace towpath {

/// Pins an arena for GPUs in the background, a segment at a time: first those that were asked for,
/// and then the rest. No lock is held while the driver works. Thread-safe.
class arena_pins : public std::enable_shared_from_this<arena_pins> {
public:
  arena_pins(std::span<std::byte> bytes, std::uint64_t segment_bytes);

  /// Whether the segment is pinned. If not, it will be.
  bool ask(gpu::port& way, std::size_t segment);

  /// Unpins in the background too, and only then unmaps `memory`.
  static void release(std::shared_ptr<arena_pins> pins, shared_file memory);

private:
  struct segment_state {
    std::atomic<bool> pinned{false};
    bool wanted = false;
  };

  /// These three are called under the lock.
  void schedule(duration delay, void (arena_pins::*step)());
  void schedule_next();
  std::size_t choose();

  void pin_one();
  void end_pause();
  void unpin_one();

  const std::span<std::byte> bytes_;
  const std::uint64_t segment_bytes_;
  /// The process that has asked, if any has.
  std::atomic<pid_t> process_{0};
  std::mutex mutex_;
  std::vector<segment_state> segments_;
  std::deque<std::size_t> wanted_;
  std::shared_ptr<gpu::port> way_;
  /// Whether a step is scheduled or running.
  bool busy_ = false;
  bool released_ = false;
  backoff retries_{std::chrono::milliseconds{250}, std::chrono::minutes{1}};
  /// The pins end before the mapping does.
  shared_file memory_;
  std::vector<gpu::memory> pins_;
};

} // namespace towpath
