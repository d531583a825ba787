#include <towpath/core/executor.hpp>

#include <towpath/core/os/thread.hpp>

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
      ++idle;
      changed.wait(lock, [this] { return closed || !jobs.empty(); });
      --idle;
      if (jobs.empty())
        return;
      auto job = std::move(jobs.front());
      jobs.pop_front();
      lock.unlock();
      job();
      job = nullptr;
      lock.lock();
    }
  }
};

class thread_executor final : public executor {
public:
  explicit thread_executor(unsigned limit) : limit_(std::max(limit, 1U)) {}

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
    const std::lock_guard lock{queue_->mutex};
    queue_->jobs.push_back(std::move(job));
    if (queue_->jobs.size() > queue_->idle && threads_.size() < limit_)
      threads_.push_back(start_thread("towpath-work", [queue = queue_] { queue->work(); }));
    queue_->changed.notify_one();
  }

private:
  unsigned limit_;
  std::shared_ptr<job_queue> queue_ = std::make_shared<job_queue>();
  std::vector<std::thread> threads_;
};

} // namespace

std::shared_ptr<executor> make_thread_executor(unsigned threads) {
  return std::make_shared<thread_executor>(threads);
}

} // namespace towpath
