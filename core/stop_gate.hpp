#pragma once

// Internal. It is installed only because the transport interface includes it.

#include <atomic>

namespace towpath {

/// Settles the race between starting a piece of work and stopping it.
class stop_gate {
public:
  /// For the worker. False if the work was stopped first, and must then touch nothing.
  bool begin() { return (state_.fetch_or(begun) & stop_asked) == 0; }

  /// True if the work will never begin. Otherwise it has begun, and the caller must wait for it.
  bool stop() { return (state_.fetch_or(stop_asked) & begun) == 0; }

  bool stopped() const { return (state_.load(std::memory_order_relaxed) & stop_asked) != 0; }

private:
  static constexpr unsigned begun = 1;
  static constexpr unsigned stop_asked = 2;

  std::atomic<unsigned> state_{0};
};

} // namespace towpath
