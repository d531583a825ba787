#pragma once

#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <cstdint>
#include <vector>

namespace towpath {

/// Waits for descriptors, each known by a key of the caller's. Thread-safe.
class poller {
public:
  static result<poller> create();

  /// Watches `descriptor` for input, or for room to write. Calling it again changes the watch.
  status watch(int descriptor, std::uint64_t key, bool for_writing = false);

  /// Needed before closing a descriptor, since a forked child may keep it alive.
  void forget(int descriptor);

  /// Makes `wait` return.
  void interrupt();

  /// The keys that are ready. Returns by `deadline`, perhaps with none.
  std::vector<std::uint64_t> wait(time_point deadline);

private:
  unique_fd epoll_;
  unique_fd interrupt_;
};

} // namespace towpath
