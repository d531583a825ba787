#pragma once

#include <utility>

#include <pthread.h>

namespace towpath {

/// The calling thread's own `T`, one for each `Tag`. It stands in for a `thread_local` with a
/// destructor, at whose first use glibc aborts the process if it is out of memory.
template <class T, class Tag>
T& per_thread() {
  thread_local T* value = nullptr;
  if (value != nullptr)
    return *value;
  static pthread_key_t key;
  static const bool has_key =
      ::pthread_key_create(&key, [](void*) { delete std::exchange(value, nullptr); }) == 0;
  value = new T{};
  if (has_key)
    ::pthread_setspecific(key, value);
  return *value;
}

} // namespace towpath
