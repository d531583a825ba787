#include <towpath/control/control_system.hpp>

#include <towpath/control/control_multiplexer.hpp>
#include <towpath/control/control_scheduler.hpp>
#include <towpath/control/control_wire.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/warnings.hpp>

#include <unistd.h>

namespace towpath {
namespace {

template <class... Requests, class... Replies>
void register_types(caf::actor_system_config& config, const std::variant<Requests...>*,
                    const std::variant<Replies...>*) {
  const auto prefix = std::string{control::version_name} + '.';
  (config.add_message_type<Requests>(prefix + control::name_of<Requests>), ...);
  (config.add_message_type<control::answer<Replies>>(prefix + control::name_of<Replies>), ...);
  config.add_message_type<control::v1::call>("towpath::control_request");
  config.add_message_type<control::v1::answer>("towpath::control_reply");
}

} // namespace

std::shared_ptr<control_system> control_system::shared() {
  static std::mutex mutex;
  static std::weak_ptr<control_system> running;
  static pid_t started_in = 0;
  const std::lock_guard lock{mutex};
  if (auto found = running.lock(); found && started_in == ::getpid())
    return found;
  const auto end = [pid = started_in = ::getpid()](control_system* system) {
    // A forked child has none of the threads, and none of them can wait for itself.
    if (pid != ::getpid())
      return;
    if (!control::is_system_thread())
      return delete system;
    try {
      start_thread("towpath-end", [system] { delete system; }).detach();
    } catch (const std::exception& problem) {
      note_warning("shortage", "threads",
                   std::string{"idle threads stay until the process ends: "} + problem.what());
    }
  };
  std::shared_ptr<control_system> made{new control_system, end};
  running = made;
  return made;
}

control_system::control_system() {
  control::load_scheduler(config_);
  control::multiplexer::load(config_);
  register_types(config_, static_cast<control::request*>(nullptr),
                 static_cast<control::reply*>(nullptr));
  const leaves_no_hold scope;
  system_ = std::make_unique<caf::actor_system>(config_);
  // These would let a peer spawn actors and read our settings.
  system_->registry().erase(caf::atom("SpawnServ"));
  system_->registry().erase(caf::atom("ConfigServ"));
}

control_system::~control_system() {
  system_->await_all_actors_done();
}

} // namespace towpath
