#include <towpath/core/executor.hpp>

#include <towpath/core/guarded.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/warnings.hpp>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <vector>

namespace towpath {
namespace {

/// Shared with the threads, because a job may hold the last reference to its executor.
struct job_queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> jobs;
  std::size_t idle = 0;
  bool closed = false;

  void work() {
    std::unique_lock lock{mutex};
    for (;;) {
      changed.wait(lock, [this] { return closed || !jobs.empty(); });
      if (jobs.empty())
        return;
      --idle;
      auto job = std::move(jobs.front());
      jobs.pop_front();
      lock.unlock();
      try {
        job();
      } catch (...) {
        log(log_level::error, "a background job has failed: {}", current_error().message);
      }
      job = nullptr;
      lock.lock();
      ++idle;
    }
  }
};

class thread_executor final : public executor {
public:
  explicit thread_executor(unsigned limit) : limit_(std::max(limit, 1U)) {
    const std::lock_guard lock{queue_->mutex};
    threads_.reserve(limit_);
    add_thread();
  }

  ~thread_executor() override {
    {
      const std::lock_guard lock{queue_->mutex};
      queue_->closed = true;
    }
    queue_->changed.notify_all();
    for (auto& thread : threads_)
      finish_thread(thread);
  }

  void post(std::function<void()> job) override {
    std::unique_lock lock{queue_->mutex};
    queue_->jobs.push_back(std::move(job));
    queue_->changed.notify_one();
    try {
      if (queue_->jobs.size() > queue_->idle && threads_.size() < limit_)
        add_thread();
    } catch (const error_exception& problem) {
      lock.unlock();
      note_warning("shortage", "threads", std::string{"work waits its turn: "} + problem.what());
    }
  }

private:
  void add_thread() {
    threads_.push_back(start_thread("towpath-work", [queue = queue_] { queue->work(); }));
    ++queue_->idle;
  }

  unsigned limit_;
  std::shared_ptr<job_queue> queue_ = std::make_shared<job_queue>();
  std::vector<std::thread> threads_;
};

} // namespace

std::shared_ptr<executor> make_thread_executor(unsigned threads) {
  return std::make_shared<thread_executor>(threads);
}

} // namespace towpath
