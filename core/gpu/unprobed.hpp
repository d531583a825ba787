#pragma once

#include <utility>

namespace towpath::gpu {

/// While one lives, this thread's probes give `reason` instead of starting the driver. A process
/// that has started it can no longer fork a child that uses CUDA.
class scoped_unprobed {
public:
  static constexpr const char* reason = "the GPU has not been probed";

  explicit scoped_unprobed(bool wanted) : outer_(std::exchange(active_, wanted)) {}
  scoped_unprobed(const scoped_unprobed&) = delete;
  scoped_unprobed& operator=(const scoped_unprobed&) = delete;
  ~scoped_unprobed() { active_ = outer_; }

  static bool is_active() { return active_; }

private:
  static inline thread_local bool active_ = false;
  bool outer_;
};

} // namespace towpath::gpu
