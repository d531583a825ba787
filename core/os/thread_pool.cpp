#include <towpath/core/os/thread_pool.hpp>

#include <towpath/core/os/per_process.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/warnings.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <chrono>

namespace towpath {
namespace {

// More threads than this add no memory bandwidth, and take cores from the engine.
constexpr unsigned max_copy_threads = 8;

// The helpers' last tasks often end sooner than a caller that slept for them would wake.
constexpr std::chrono::microseconds last_task_wait{50};

} // namespace

struct thread_pool::loop {
  const std::function<void(std::size_t)>& task;
  std::size_t count;
  unsigned seats;
  /// It changes only under the mutex.
  std::atomic<unsigned> helping{0};
  std::atomic<std::size_t> next{0};
  std::atomic_flag has_thrown{};
  std::exception_ptr thrown{};

  void run() {
    try {
      for (auto index = next++; index < count; index = next++)
        task(index);
    } catch (const std::exception&) {
      next = count;
      if (!has_thrown.test_and_set())
        thrown = std::current_exception();
    }
  }

  void rethrow() const {
    if (thrown)
      std::rethrow_exception(thrown);
  }
};

thread_pool& thread_pool::shared() {
  return per_process<thread_pool>(
      [] { return std::make_unique<thread_pool>(std::min(usable_cores(), max_copy_threads)); });
}

thread_pool::thread_pool(unsigned threads) {
  helpers_.reserve(threads);
  try {
    while (this->threads() < threads)
      helpers_.push_back(start_thread("towpath-copy", [this] { help(); }));
  } catch (const std::exception& problem) {
    note_warning(
        "shortage", "threads",
        fmt::format("working on {} of {} threads: {}", this->threads(), threads, problem.what()));
  }
}

thread_pool::~thread_pool() {
  {
    const std::lock_guard lock{mutex_};
    stopping_ = true;
  }
  work_arrived_.notify_all();
  for (auto& helper : helpers_)
    helper.join();
}

void thread_pool::for_each(std::size_t count, unsigned threads,
                           const std::function<void(std::size_t)>& task) {
  const auto workers = std::min<std::size_t>({count, threads, this->threads()});
  loop work{task, count, workers > 1 ? static_cast<unsigned>(workers) - 1 : 0};
  const auto seats = work.seats;
  if (seats == 0) {
    work.run();
    return work.rethrow();
  }
  std::unique_lock lock{mutex_};
  open_loops_.push_back(&work);
  lock.unlock();
  for (unsigned woken = 0; woken < seats; ++woken)
    work_arrived_.notify_one();
  work.run();
  for (const auto until = std::chrono::steady_clock::now() + last_task_wait;
       work.helping != 0 && std::chrono::steady_clock::now() < until;)
    std::this_thread::yield();
  lock.lock();
  std::erase(open_loops_, &work);
  helper_left_.wait(lock, [&work] { return work.helping == 0; });
  work.rethrow();
}

status thread_pool::try_each(std::size_t count, const std::function<status(std::size_t)>& task) {
  std::atomic<bool> failed{false};
  status first_failure;
  for_each(count, threads(), [&](std::size_t index) {
    if (auto outcome = failed ? status{} : task(index); !outcome && !failed.exchange(true))
      first_failure = std::move(outcome);
  });
  return first_failure;
}

void thread_pool::help() {
  std::unique_lock lock{mutex_};
  for (;;) {
    work_arrived_.wait(lock, [this] { return stopping_ || !open_loops_.empty(); });
    if (stopping_)
      return;
    auto& work = *open_loops_.front();
    ++work.helping;
    if (--work.seats == 0)
      open_loops_.erase(open_loops_.begin());
    lock.unlock();
    work.run();
    lock.lock();
    if (--work.helping == 0)
      helper_left_.notify_all();
  }
}

void parallel_for(std::size_t count, unsigned threads,
                  const std::function<void(std::size_t)>& task) {
  if (count > 1 && threads > 1)
    return thread_pool::shared().for_each(count, threads, task);
  for (std::size_t index = 0; index < count; ++index)
    task(index);
}

} // namespace towpath
