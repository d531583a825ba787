#include <towpath/control/control_multiplexer.hpp>

#include <towpath/control/control_scheduler.hpp>
#include <towpath/core/guarded.hpp>

#include <caf/io/middleman.hpp>
#include <caf/scheduler/abstract_coordinator.hpp>

namespace towpath::control {
namespace {

// A broker with more to do than this lets the sockets have a turn.
constexpr std::size_t messages_per_turn = 64;

class middleman final : public caf::io::middleman {
public:
  middleman(caf::actor_system& system, std::shared_ptr<multiplexer::resources> taken)
      : caf::io::middleman(system), backend_(system, std::move(taken)) {}

  multiplexer& backend() override { return backend_; }

  void start() override {
    caf::io::middleman::start();
    backend_.run();
  }

private:
  multiplexer backend_;
};

} // namespace

void multiplexer::load(caf::actor_system_config& config) {
  auto events = poller::create();
  if (!events)
    throw error_exception{events.error()};
  // With these, the middleman starts no thread.
  config.set("middleman.manual-multiplexing", true);
  config.set("middleman.workers", 0);
  config.set("middleman.attach-utility-actors", true);
  config.module_factories.emplace_back(
      [taken = std::make_shared<resources>(std::move(*events))](caf::actor_system& system) {
        return new middleman{system, taken};
      });
}

multiplexer& multiplexer::of(caf::actor_system& system) {
  return dynamic_cast<multiplexer&>(system.middleman().backend());
}

status multiplexer::watch(int socket, poller::interest wanted, std::function<void()> on_ready) {
  watched_[socket] = std::move(on_ready);
  return loop().events().watch(socket, socket, wanted);
}

void multiplexer::forget(int socket) {
  if (const auto ended = watched_.extract(socket))
    loop().events().forget(socket);
}

void multiplexer::exec_later(caf::resumable* job) {
  if (job->subtype() == caf::resumable::io_actor ||
      job->subtype() == caf::resumable::function_object)
    loop().spawn(resume(job));
  else
    system().scheduler().enqueue(job);
}

task<status> multiplexer::resume(caf::resumable* job) {
  if (!has_ended_ && job->resume(this, messages_per_turn) == caf::resumable::resume_later)
    exec_later(job);
  else
    intrusive_ptr_release(job);
  co_return status{};
}

void multiplexer::run() {
  thread_id(taken_->thread.id());
  taken_->thread.run([this] {
    enter_system_thread();
    while (!loop().has_stopped())
      for (const auto socket : loop().turn())
        // It is copied, since it may forget its own socket.
        if (const auto found = watched_.find(socket); found != watched_.end())
          std::function{found->second}();
  });
}

bool multiplexer::try_run_once() {
  // A loop that has stopped runs jobs on the thread that posts them, so it stops on its own thread.
  post([this] { loop().stop(); });
  taken_->thread.finish();
  loop().drain();
  has_ended_ = true;
  watched_.clear();
  return false;
}

} // namespace towpath::control
