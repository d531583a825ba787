#include <towpath/relay/relay_stage.hpp>

#include <towpath/control/control_system.hpp>
#include <towpath/relay/driver.hpp>

#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <shared_mutex>

namespace towpath::detail::relay {
namespace {

class running_stage final : public relay_stage {
public:
  explicit running_stage(environment world) : paths_(world.paths) {
    auto running = start_driver(system_->get(), std::move(world));
    calls_ = std::move(running.calls);
    supervisor_ = std::move(running.supervisor);
  }

  ~running_stage() override { running_stage::stop(); }

  submitter& calls() override { return *calls_; }

  void poll_briefly(const std::function<bool()>& done) override {
    const std::shared_lock lock{mutex_};
    if (!paths_.empty())
      paths_.front().carrier->poll_briefly(done);
  }

  void stop() override {
    std::unique_lock lock{mutex_};
    const auto system = std::move(system_);
    const auto supervisor = std::move(supervisor_);
    // The transports are destroyed last, and so before this returns.
    const auto paths = std::exchange(paths_, {});
    lock.unlock();
    if (!system)
      return;
    const leaves_no_hold scope;
    const caf::scoped_actor self{system->get()};
    caf::anon_send_exit(supervisor, caf::exit_reason::user_shutdown);
    self->wait_for(supervisor);
  }

private:
  /// Keeps callers from polling a transport that is being stopped.
  std::shared_mutex mutex_;
  std::shared_ptr<control_system> system_ = control_system::shared();
  std::vector<named_transport> paths_;
  std::shared_ptr<submitter> calls_;
  caf::actor supervisor_;
};

} // namespace

std::shared_ptr<relay_stage> relay_stage::start(environment world) {
  const leaves_no_hold scope;
  return std::make_shared<running_stage>(std::move(world));
}

} // namespace towpath::detail::relay
