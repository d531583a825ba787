#pragma once

#include <csignal>
#include <thread>
#include <utility>

#include <pthread.h>

namespace towpath {

/// While this lives, the current thread and any that it starts take no asynchronous signals, which
/// leaves those to the program's own threads.
class signals_blocked {
public:
  signals_blocked() {
    sigset_t all;
    ::sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT})
      ::sigdelset(&all, fault);
    ::pthread_sigmask(SIG_BLOCK, &all, &previous_);
  }

  signals_blocked(const signals_blocked&) = delete;
  signals_blocked& operator=(const signals_blocked&) = delete;
  ~signals_blocked() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

private:
  sigset_t previous_{};
};

/// Starts a background thread. `name` has at most 15 characters.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  const signals_blocked inherited;
  return std::thread{[name, body = std::move(body)]() mutable {
    ::pthread_setname_np(::pthread_self(), name);
    body();
  }};
}

/// Joins `thread`, or lets it go if it is the caller: the last owner of an object may be the
/// object's own thread.
inline void finish_thread(std::thread& thread) {
  if (thread.get_id() == std::this_thread::get_id())
    thread.detach();
  else if (thread.joinable())
    thread.join();
}

} // namespace towpath
