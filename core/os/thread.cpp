#include <towpath/core/os/thread.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>

#include <future>

namespace towpath {

void detail::throw_thread_failure(const char* name, const std::error_code& cause) {
  throw error_exception{fail(errc::overloaded,
                             "cannot start the thread {}: {}; raise the limit on processes (ulimit "
                             "-u, or the container's pids limit) or on address space (ulimit -v)",
                             name, cause.message())};
}

struct reserved_thread::handover : std::promise<std::function<void()>> {};

reserved_thread::reserved_thread(const char* name)
    : body_(std::make_unique<handover>()),
      thread_(start_thread(name, [given = body_->get_future()]() mutable { given.get()(); })) {}

reserved_thread::~reserved_thread() {
  finish();
}

void reserved_thread::run(std::function<void()> body) {
  if (const auto waiting = std::move(body_))
    waiting->set_value(std::move(body));
}

void reserved_thread::finish() {
  run([] {});
  finish_thread(thread_);
}

} // namespace towpath
