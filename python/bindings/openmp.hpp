#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <thread>

#include <dlfcn.h>

namespace towpath::python {

/// Runs `wait` while the calling thread's OpenMP team sleeps.
///
/// After a parallel region, a team spins for milliseconds in case another follows. That is about as
/// long as a call to a host takes, and a host on the same cores would get only one of them. OpenMP
/// has no call that ends the spinning, so the team is given a region in which it blocks. GNU's,
/// LLVM's and Intel's runtimes all export this entry point. A process with none has no team.
inline void with_openmp_asleep(const std::function<void()>& wait) {
  using parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static const auto run = reinterpret_cast<parallel>(::dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (run == nullptr)
    return wait();
  struct region {
    const std::function<void()>& wait;
    std::thread::id caller = std::this_thread::get_id();
    // An atomic of this size is a futex of its own.
    std::atomic<int> ended = 0;
    std::exception_ptr failure;
  } shared{wait};
  const auto body = [](void* address) {
    auto& own = *static_cast<region*>(address);
    if (std::this_thread::get_id() != own.caller)
      return own.ended.wait(0);
    try {
      own.wait();
    } catch (...) {
      own.failure = std::current_exception();
    }
    own.ended = 1;
    own.ended.notify_all();
  };
  run(body, &shared, 0, 0);
  if (shared.failure)
    std::rethrow_exception(shared.failure);
}

} // namespace towpath::python
