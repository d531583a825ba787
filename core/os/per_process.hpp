#pragma once

#include <atomic>
#include <memory>

#include <pthread.h>

namespace towpath {

/// The process's one `T`, from `make`. It is never destroyed, since threads may use it while the
/// process exits. A forked child has none of those threads, so it gets a new one.
template <class T, class Make>
T& per_process(Make make) {
  static std::atomic<T*> current{nullptr};
  [[maybe_unused]] static const int registered =
      ::pthread_atfork(nullptr, nullptr, [] { current = nullptr; });
  auto* found = current.load();
  if (found != nullptr)
    return *found;
  std::unique_ptr<T> made = make();
  return current.compare_exchange_strong(found, made.get()) ? *made.release() : *found;
}

} // namespace towpath
