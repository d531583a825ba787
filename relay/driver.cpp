#include <towpath/relay/driver.hpp>

#include <towpath/actors/actor_mailbox.hpp>
#include <towpath/actors/service_actor.hpp>
#include <towpath/actors/supervisor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/relay/relay_state.hpp>
#include <towpath/transports/io_actor.hpp>

TOWPATH_LOCAL_MESSAGE(detail::relay::order)

namespace towpath::detail::relay {
namespace {

// Threads start on demand. Beyond the shared ones, each of 256 senders can have one.
constexpr unsigned pull_threads = max_shared_pull_threads + 256;
constexpr unsigned copy_threads = 2;
// A put that waits for its caller's stream takes one.
constexpr unsigned copy_threads_with_gpu = 16;

error stopped_transport() {
  return fail(errc::peer_lost, "the transport has stopped");
}

/// What the driver uses but cannot end: ending these waits for threads, and the driver may be
/// running on one of them. The supervisor owns them, since it only runs on the scheduler.
struct shared_parts {
  shared_parts(const environment& world, caf::actor_clock& clock)
      : slots{std::make_shared<slot_sender>(world, [&clock] { return clock.now(); }),
              std::make_shared<slot_receiver>(world.max_direct_get_bytes)},
        mailbox(std::make_shared<actor_mailbox>(world.delivery)), control(world.control),
        copier(world.make_executor(world.gpu ? copy_threads_with_gpu : copy_threads)) {}
  shared_parts(const shared_parts&) = delete;
  shared_parts& operator=(const shared_parts&) = delete;
  ~shared_parts() { mailbox->close(); }

  slot_ends slots;
  std::shared_ptr<actor_mailbox> mailbox;
  std::shared_ptr<control_client> control;
  std::shared_ptr<executor> copier;
  std::shared_ptr<void> control_port;
};

using driver_interface = transport_user::extend<msg::event<order>, msg::event<msg::wakeup>>;

class driver final : public service_actor<driver_interface>, private host {
public:
  driver(caf::actor_config& config, const environment& world, std::vector<transport_actor> io,
         const shared_parts* parts)
      : service_actor(config, "relay driver"), paths_(world.paths), io_(std::move(io)),
        mailbox_(parts->mailbox), control_(parts->control), copier_(parts->copier),
        state_(std::make_unique<relay_state>(static_cast<host&>(*this), world, parts->slots)) {}

  behavior_type make_behavior() override {
    // Its operations end first, so that none is left with a copy under way.
    set_exit_handler([this](const caf::exit_msg& exit) {
      exit_ = exit.reason;
      state_->apply({close_order{{}, std::make_shared<relay_completion>()}});
      settle();
    });
    return {
        [this](const msg::channel_opened& event) {
          state_->on_opened(link_of(event.channel));
          settle();
        },
        [this](const msg::frame_received& event) {
          state_->on_frame(link_of(event.channel), event.content);
          settle();
        },
        [this](const msg::frame_refused& event) {
          state_->on_refused(event.call, event.reason);
          settle();
        },
        [this](const msg::channel_closed& event) {
          state_->on_closed(link_of(event.channel), event.reason);
          settle();
        },
        [this](order& next) {
          state_->apply(std::move(next));
          settle();
        },
        [this](msg::wakeup) { settle(); },
    };
  }

  /// A pending timer can keep this object for long, and must not keep the pool's memory with it.
  void on_exit() override {
    if (state_)
      state_->abandon(fail(errc::internal, "the relay's actor has failed"));
    state_ = nullptr;
    paths_.clear();
    io_.clear();
    control_ = nullptr;
    copier_ = nullptr;
  }

private:
  link_id link_of(channel_id channel) { return {position_of_sender(io_), channel}; }

  void settle() {
    const auto next = state_->settle(now());
    if (exit_ && state_->idle())
      return quit(*exit_);
    wake_by(next);
  }

  time_point time() override { return now(); }
  const std::shared_ptr<transport>& path(std::size_t index) override {
    return paths_[index].carrier;
  }

  void post_frame(link_id link, frame content) override {
    send(io_[link.path], msg::send_frame{link.channel, std::move(content)});
  }

  void close(link_id link) override { send(io_[link.path], msg::close_channel{link.channel}); }

  void run(std::function<void()> job, std::function<void()> then) override {
    copier_->post([mailbox = mailbox_, job = std::move(job), then = std::move(then)] {
      job();
      mailbox->post(order{continuation{then}});
    });
  }

  std::function<void(std::function<void()>)> make_reporter() override {
    return [mailbox = mailbox_](std::function<void()> then) {
      mailbox->post(order{continuation{std::move(then)}});
    };
  }

  void page_in(page_ranges wanted, std::function<void()> then) override {
    pager_->page_in(std::move(wanted), [mailbox = mailbox_, then = std::move(then)] {
      mailbox->post(order{continuation{then}});
    });
  }

  void pull(link_id link, std::shared_ptr<pull_request> wanted, bool may_stall,
            std::function<void(status)> then) override {
    if (path(link.path)->maps_arenas() && wanted->range.size() <= brief_pull_bytes &&
        !wanted->gpu && wanted->source.key.empty() && !may_stall) {
      const auto report = run_transfer(*path(link.path), link.channel, *wanted);
      return send(this, order{continuation{
                            [then = std::move(then), outcome = report ? status{} : report.error()] {
                              then(outcome);
                            }}});
    }
    const auto finish = [this, then = std::move(then)](const status& outcome) {
      then(outcome);
      settle();
    };
    request(io_[link.path], caf::infinite, msg::pull{link.channel, std::move(wanted)})
        .then(
            [finish](const msg::transferred& done) {
              finish(done.report ? status{} : done.report.error());
            },
            [finish](const caf::error&) { finish(stopped_transport()); });
  }

  void connect(const std::string& address, control::attach wanted, std::size_t index,
               duration timeout, std::function<void(result<link_id>)> then) override {
    control_->attach(
        address, std::move(wanted), timeout,
        [this, mailbox = mailbox_, index, then = std::move(then)](result<channel_ticket> answer) {
          mailbox->post(order{continuation{[this, ticket = std::move(answer), index, then] {
            if (ticket)
              dial(index, *ticket, then);
            else
              then(ticket.error());
          }}});
        });
  }

  void dial(std::size_t index, const channel_ticket& ticket,
            const std::function<void(result<link_id>)>& then) {
    const auto finish = [this, then](result<link_id> link) {
      then(std::move(link));
      settle();
    };
    request(io_[index], caf::infinite, msg::dial{ticket, caf::actor_cast<transport_user>(this)})
        .then(
            [index, finish](const msg::dialed& answer) {
              finish(answer.channel
                         ? result<link_id>{link_id{index, *answer.channel}}
                         : error{errc::no_capable_backend, answer.channel.error().message});
            },
            [finish](const caf::error&) { finish(stopped_transport()); });
  }

  void invite(std::size_t index, control::responder respond) override {
    request(io_[index], caf::infinite, msg::invite{caf::actor_cast<transport_user>(this)})
        .then([respond](const msg::invited& made) { respond(made.ticket); },
              [respond](const caf::error&) { respond(stopped_transport()); });
  }

  std::shared_ptr<void> make_lease(operation_id id, std::shared_ptr<void> memory) override {
    return {nullptr, [mailbox = mailbox_, id, memory = std::move(memory)](void*) {
              mailbox->post(order{release_order{id}});
            }};
  }

  std::vector<named_transport> paths_;
  std::vector<transport_actor> io_;
  std::shared_ptr<actor_mailbox> mailbox_;
  std::shared_ptr<control_client> control_;
  std::shared_ptr<executor> copier_;
  std::shared_ptr<pager> pager_ = std::make_shared<pager>();
  std::unique_ptr<relay_state> state_;
  std::optional<caf::error> exit_;
};

} // namespace

running_relay start_driver(caf::actor_system& system, environment world) {
  auto parts = std::make_shared<shared_parts>(world, system.clock());
  const auto mailbox = parts->mailbox;
  std::vector<transport_actor> io;
  std::vector<supervised> children;
  // All that can fail comes before the first actor, which nobody would end.
  std::vector<std::shared_ptr<executor>> pulling(world.paths.size());
  std::ranges::generate(pulling, [&world] { return world.make_executor(pull_threads); });
  for (const auto& [name, carrier] : world.paths) {
    io.push_back(spawn_io_actor(system, carrier, std::move(pulling[io.size()]), world.delivery));
    children.push_back({name + " I/O actor", caf::actor_cast<caf::actor>(io.back())});
  }
  const auto actor = system.spawn<driver>(world, std::move(io), parts.get());
  mailbox->open(actor);
  // It stops first, since it needs the I/O actors to end its operations.
  children.insert(children.begin(), {"driver", caf::actor_cast<caf::actor>(actor)});

  running_relay made{std::make_shared<submitter>(
      world, parts->slots, [mailbox](order&& next) { mailbox->post(std::move(next)); })};
  made.handler.on_call = [mailbox](control::call asked) { mailbox->post(order{std::move(asked)}); };
  if (world.serve)
    parts->control_port = world.serve(made.handler);
  world = {};
  for (const auto& each : children)
    made.actors.push_back(each.running);
  // A supervisor drops this function after its children have ended, and before it ends itself.
  auto on_failure = [parts = std::move(parts)](const error& failure) {
    log(log_level::error, "a relay has {}", failure.message);
  };
  made.supervisor = spawn_supervisor(system, std::move(children), std::move(on_failure));
  made.actors.push_back(made.supervisor);
  return made;
}

} // namespace towpath::detail::relay
