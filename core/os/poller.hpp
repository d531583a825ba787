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
  /// A descriptor that has failed, or has been shut, is always reported.
  enum class interest { read, write, both };

  static result<poller> create();

  /// Reports `key` for as long as `descriptor` is ready. Calling either again changes the watch.
  status watch(int descriptor, std::uint64_t key, interest wanted = interest::read);

  /// Reports it once, to one thread.
  status watch_once(int descriptor, std::uint64_t key, interest wanted);

  /// Needed before closing a descriptor, since a forked child may keep it alive.
  void forget(int descriptor);

  /// Makes one `wait` return, now or when the next begins.
  void interrupt();

  /// The keys that are ready. Returns by `deadline`, perhaps with none.
  std::vector<std::uint64_t> wait(time_point deadline);

private:
  status set_watch(int descriptor, std::uint64_t key, std::uint32_t events);

  unique_fd epoll_;
  unique_fd interrupt_;
};

} // namespace towpath
