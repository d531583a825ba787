#include <towpath/relay/relay_stage.hpp>

#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

namespace towpath::detail::relay {

relay_stage::relay_stage(environment world) : paths_(world.paths), memory_(world.memory) {
  const leaves_no_hold scope;
  auto running = start_driver(system_->get(), std::move(world));
  calls_ = std::move(running.calls);
  supervisor_ = std::move(running.supervisor);
}

void relay_stage::poll_briefly(operation_id id, const std::function<bool()>& done) {
  std::shared_lock lock{mutex_};
  if (paths_.empty())
    return;
  const auto has_news = [&] { return calls_->is_finished(id) || done(); };
  while (!has_news())
    if (!calls_->stage_more(id)) {
      paths_.front().carrier->poll_briefly(std::cref(has_news));
      break;
    }
  if (!calls_->is_finished(id))
    return;
  lock.unlock();
  calls_->collect(id);
}

void relay_stage::stop() {
  std::unique_lock lock{mutex_};
  const auto system = std::move(system_);
  const auto supervisor = std::move(supervisor_);
  const auto memory = std::move(memory_);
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

} // namespace towpath::detail::relay
