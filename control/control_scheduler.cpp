#include <towpath/control/control_scheduler.hpp>

#include <towpath/actors/thread_setup.hpp>
#include <towpath/core/executor.hpp>
#include <towpath/core/os/thread.hpp>

#include <caf/actor_system.hpp>
#include <caf/detail/thread_safe_actor_clock.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/scheduler/abstract_coordinator.hpp>

namespace towpath::control {
namespace {

constexpr unsigned max_workers = 2;

thread_local bool in_system = false;

struct scheduler_threads {
  std::shared_ptr<executor> workers = make_thread_executor(max_workers);
  reserved_thread clock{"towpath-clock"};
};

class worker_unit final : public caf::execution_unit {
public:
  using execution_unit::execution_unit;

  void exec_later(caf::resumable* job) override { system().scheduler().enqueue(job); }
};

/// Stands in for CAF's printer, which takes a thread and writes to the program's stdout.
caf::behavior silent_printer(caf::event_based_actor* self) {
  self->set_default_handler(caf::drop);
  return {[](caf::ok_atom) {}};
}

class scheduler final : public caf::scheduler::abstract_coordinator {
public:
  scheduler(caf::actor_system& system, std::shared_ptr<scheduler_threads> threads)
      : abstract_coordinator(system), threads_(std::move(threads)),
        workers_(std::move(threads_->workers)) {}

  void start() override {
    threads_->clock.run([this] {
      enter_system_thread();
      clock_.run_dispatch_loop();
    });
    utility_actors_[printer_id] = system().spawn<caf::hidden + caf::lazy_init>(silent_printer);
  }

  void stop() override {
    std::unique_lock lock{mutex_};
    idle_.wait(lock, [this] { return jobs_ == 0; });
    auto workers = std::move(workers_);
    lock.unlock();
    workers = nullptr;
    utility_actors_[printer_id] = nullptr;
    clock_.cancel_dispatch_loop();
    threads_->clock.finish();
  }

  void enqueue(caf::resumable* job) override {
    std::unique_lock lock{mutex_};
    if (!workers_) {
      lock.unlock();
      return cleanup_and_release(job);
    }
    // `stop` keeps the workers for as long as a job is counted.
    ++jobs_;
    const auto workers = workers_;
    lock.unlock();
    workers->post([this, job] { run(job); });
  }

  caf::actor_clock& clock() noexcept override { return clock_; }
  bool detaches_utility_actors() const override { return false; }

private:
  void run(caf::resumable* job) {
    enter_system_thread();
    worker_unit unit{&system()};
    if (job->resume(&unit, max_throughput()) == caf::resumable::resume_later)
      enqueue(job);
    else
      intrusive_ptr_release(job);
    const std::lock_guard lock{mutex_};
    if (--jobs_ == 0)
      idle_.notify_all();
  }

  std::shared_ptr<scheduler_threads> threads_;
  caf::detail::thread_safe_actor_clock clock_;
  std::mutex mutex_;
  std::condition_variable idle_;
  std::shared_ptr<executor> workers_;
  std::size_t jobs_ = 0;
};

} // namespace

void load_scheduler(caf::actor_system_config& config) {
  config.module_factories.emplace_back(
      [threads = std::make_shared<scheduler_threads>()](caf::actor_system& system) {
        return new scheduler{system, threads};
      });
}

void enter_system_thread() {
  in_system = true;
  prepare_thread_for_actors();
}

bool is_system_thread() {
  return in_system;
}

} // namespace towpath::control
