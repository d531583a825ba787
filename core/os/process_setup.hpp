#pragma once

#include <towpath/core/guarded.hpp>

namespace towpath {

/// Readies the process for something that holds threads and descriptors: it fills the memory
/// reserve, and keeps the numbers of closed standard streams from being given out.
status prepare_process();

/// While this lives, a file that outgrows `ulimit -f` on the current thread is an error, where the
/// kernel would end the process. Shared memory counts as a file.
class file_size_signal_ignored {
public:
  file_size_signal_ignored();
  file_size_signal_ignored(const file_size_signal_ignored&) = delete;
  file_size_signal_ignored& operator=(const file_size_signal_ignored&) = delete;
  ~file_size_signal_ignored();

private:
  bool was_blocked_ = false;
};

/// Every public function that opens something does so through this. A thread, a descriptor or
/// memory that cannot be had is then that function's error.
template <class Open>
auto guarded_open(const Open& open) -> decltype(open()) {
  const file_size_signal_ignored scope;
  return guarded([&open]() -> decltype(open()) {
    if (const auto ready = prepare_process(); !ready)
      return ready.error();
    return open();
  });
}

} // namespace towpath
