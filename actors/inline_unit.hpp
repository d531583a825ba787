#pragma once

#include <caf/execution_unit.hpp>

#include <deque>

namespace towpath {

/// Marks an actor that never blocks, and may therefore run on a thread that polls a data path.
class never_blocks {
public:
  virtual ~never_blocks() = default;
};

/// Runs the actors that a message wakes on the current thread. Handing a frame to a scheduler
/// thread instead would cost more than the rest of the call.
class inline_unit final : public caf::execution_unit {
public:
  using execution_unit::execution_unit;

  void exec_later(caf::resumable* job) override;

  /// Returns when no actor that was woken here has anything left to do.
  void run();

private:
  std::deque<caf::resumable*> jobs_;
};

} // namespace towpath
