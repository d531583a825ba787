#pragma once

#include <csignal>
#include <functional>
#include <memory>
#include <system_error>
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

namespace detail {
[[noreturn]] void throw_thread_failure(const char* name, const std::error_code& cause);
} // namespace detail

/// Starts a background thread. `name` has at most 15 characters. Throws an `error_exception` if the
/// system has no room for one, so the caller is `guarded` or can do without.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  const signals_blocked inherited;
  try {
    return std::thread{[name, body = std::move(body)]() mutable {
      ::pthread_setname_np(::pthread_self(), name);
      body();
    }};
  } catch (const std::system_error& problem) {
    detail::throw_thread_failure(name, problem.code());
  }
}

/// Joins `thread`, or lets it go if it is the caller: the last owner of an object may be the
/// object's own thread.
inline void finish_thread(std::thread& thread) {
  if (thread.get_id() == std::this_thread::get_id())
    thread.detach();
  else if (thread.joinable())
    thread.join();
}

/// A thread that is started while its owner is being opened, where a failure can be reported, and
/// that gets its work later, where it could not.
class reserved_thread {
public:
  /// Throws like `start_thread`.
  explicit reserved_thread(const char* name);
  reserved_thread(const reserved_thread&) = delete;
  reserved_thread& operator=(const reserved_thread&) = delete;
  ~reserved_thread();

  /// Only the first call counts.
  void run(std::function<void()> body);

  /// See `finish_thread`.
  void finish();

  /// Lets a thread that has its work go on alone.
  void detach() { thread_.detach(); }

  std::thread::id id() const { return thread_.get_id(); }

private:
  struct handover;

  std::unique_ptr<handover> body_;
  std::thread thread_;
};

} // namespace towpath
