#include <towpath/core/gpu/background.hpp>

#include <towpath/core/os/per_process.hpp>
#include <towpath/core/os/timer_thread.hpp>
#include <towpath/core/warnings.hpp>

#include <cstdlib>
#include <map>

namespace towpath::gpu {
namespace {

constexpr auto longest_wait_at_exit = std::chrono::seconds{2};

class background_thread {
public:
  static background_thread& shared() {
    return per_process<background_thread>([] { return std::make_unique<background_thread>(); });
  }

  bool post(duration delay, std::function<void()>& job) {
    const std::lock_guard lock{mutex_};
    try {
      if (!started_)
        timer_.start("towpath-pin", [this] { run_one(); });
    } catch (const std::exception& problem) {
      note_warning("shortage", "threads",
                   std::string{"a GPU's transfers are staged: "} + problem.what());
      return false;
    }
    started_ = true;
    timer_.wake_by(jobs_.emplace(steady_clock::now() + delay, std::move(job))->first);
    return true;
  }

  /// A call that is in the driver while the driver is torn down could crash.
  void stop() {
    std::unique_lock lock{mutex_};
    stopped_ = true;
    idle_.wait_for(lock, longest_wait_at_exit, [this] { return !running_; });
  }

private:
  void run_one() {
    std::unique_lock lock{mutex_};
    if (!stopped_ && !jobs_.empty() && jobs_.begin()->first <= steady_clock::now()) {
      auto due = jobs_.extract(jobs_.begin());
      running_ = true;
      lock.unlock();
      due.mapped()();
      due = {};
      lock.lock();
      running_ = false;
      idle_.notify_all();
    }
    if (!stopped_ && !jobs_.empty())
      timer_.wake_by(jobs_.begin()->first);
  }

  std::mutex mutex_;
  std::condition_variable idle_;
  std::multimap<time_point, std::function<void()>> jobs_;
  bool started_ = false;
  bool running_ = false;
  bool stopped_ = false;
  timer_thread timer_;
};

} // namespace

bool run_in_background(duration delay, std::function<void()> job) {
  // The driver has started by now, so this handler runs before its own.
  [[maybe_unused]] static const int registered =
      std::atexit([] { background_thread::shared().stop(); });
  return background_thread::shared().post(delay, job);
}

} // namespace towpath::gpu
