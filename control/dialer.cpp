#include <towpath/control/dialer.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath {

/// Hands one transport's events to the attempts that they belong to.
class dialer::channel_events final : public transport_events {
public:
  channel_events(dialer& owner, const transport* path) : owner_(owner), path_(path) {}

  void on_opened(channel_id channel) override {
    if (const auto found = owner_.find(path_, channel); found.events)
      found.events->on_opened(found.path, channel);
  }

  void on_frame(channel_id channel, frame content) override {
    if (const auto found = owner_.find(path_, channel); found.events)
      found.events->on_frame(std::move(content));
  }

  void on_closed(channel_id channel, const error& reason) override {
    owner_.close(owner_.find(path_, channel).id, reason);
  }

private:
  // `stop` ends every transport's events before the dialer can end.
  dialer& owner_;
  const transport* path_;
};

dialer::dial_id dialer::dial(const link_attempt& attempt, std::shared_ptr<link_events> events,
                             incarnation expected) {
  const std::lock_guard lock{mutex_};
  if (!world_.control)
    return {};
  const dial_id id{++last_id_};
  lines_.emplace(id, line{id, std::move(events)});
  // Some containers have a machine id of their own, which must not overrule the user.
  const auto machine = world_.required == "shm" && expected == incarnation{} ? "" : machine_id();
  world_.control->attach(
      attempt.address, {service_, expected, attempt.transport, machine}, attempt.timeout,
      [weak = weak_from_this(), id, name = attempt.transport](const auto& ticket) {
        if (const auto self = weak.lock())
          self->on_ticket(id, name, ticket);
      });
  return id;
}

void dialer::on_ticket(dial_id id, const std::string& name, const result<channel_ticket>& ticket) {
  if (!ticket)
    return close(id, ticket.error());
  if (const auto found = find(id); found.events)
    found.events->on_ticket();
  if (const auto opening = open(id, name, *ticket); !opening)
    close(id, opening.error());
}

status dialer::open(dial_id id, const std::string& name, const channel_ticket& ticket) {
  const std::lock_guard starting{starting_};
  if (!find(id).events)
    return {};
  if (!paths_.contains(name)) {
    TOWPATH_TRY(made, world_.make_transport(name));
    TOWPATH_CHECK(guarded([&] {
      made->start(std::make_shared<channel_events>(*this, made.get()));
      return status{};
    }));
    paths_.emplace(name, std::move(made));
  }
  // The channel's first event waits for this lock, and so finds its line.
  const std::lock_guard lock{mutex_};
  const auto found = lines_.find(id);
  if (found == lines_.end())
    return {};
  const auto& path = paths_.at(name);
  TOWPATH_TRY(channel, path->dial(ticket));
  found->second.path = path;
  found->second.channel = channel;
  channels_.emplace(std::pair{path.get(), channel}, id);
  return {};
}

dialer::line dialer::find(dial_id id) {
  const std::lock_guard lock{mutex_};
  const auto found = lines_.find(id);
  return found == lines_.end() ? line{} : found->second;
}

dialer::line dialer::find(const transport* path, channel_id channel) {
  const std::lock_guard lock{mutex_};
  const auto found = channels_.find({path, channel});
  return found == channels_.end() ? line{} : lines_.at(found->second);
}

dialer::line dialer::take(dial_id id) {
  const std::lock_guard lock{mutex_};
  const auto found = lines_.extract(id);
  if (found.empty())
    return {};
  channels_.erase({found.mapped().path.get(), found.mapped().channel});
  return std::move(found.mapped());
}

void dialer::close(dial_id id, const error& reason) {
  if (const auto ended = take(id); ended.events)
    ended.events->on_closed(reason);
}

void dialer::hang_up(dial_id id) {
  if (const auto ended = take(id); ended.path)
    ended.path->close(ended.channel, fail(errc::cancelled, "the channel was closed"));
}

void dialer::stop() {
  std::unique_lock starting{starting_};
  std::unique_lock lock{mutex_};
  const auto paths = std::exchange(paths_, {});
  const auto lines = std::exchange(lines_, {});
  const auto control = std::exchange(world_.control, nullptr);
  channels_.clear();
  lock.unlock();
  starting.unlock();
  for (const auto& [name, path] : paths)
    path->stop();
}

} // namespace towpath
