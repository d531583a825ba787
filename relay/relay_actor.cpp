#include <towpath/relay/relay_actor.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/relay/publisher.hpp>

#include <algorithm>

namespace towpath::detail::relay {
namespace {

// A copy from shared memory of up to this size ends sooner than an executor would wake and answer.
constexpr std::uint64_t brief_pull_bytes = 2 * mib;

std::vector<std::string> names_of(const std::vector<relay_path>& paths) {
  std::vector<std::string> names;
  names.reserve(paths.size());
  for (const auto& each : paths)
    names.push_back(each.name);
  return names;
}

error stopped_transport() {
  return fail(errc::peer_lost, "the transport has stopped");
}

class relay final : public service_actor<relay_actor>, private host {
public:
  relay(caf::actor_config& config, relay_environment environment)
      : service_actor(config, "relay"), world_(std::move(environment)), pool_(world_.memory),
        publisher_(*this, operations_, pool_),
        fetcher_(*this, operations_, names_of(world_.paths), world_.memory->id(), world_.rank) {}

  behavior_type make_behavior() override {
    // Its operations end first, so that none is left with a copy under way.
    set_exit_handler([this](const caf::exit_msg& exit) {
      exit_ = exit.reason;
      operations_.drain({std::nullopt, {}, std::make_shared<relay_completion>()}, now());
      settle();
    });
    return {
        [this](const msg::channel_opened& event) {
          if (const auto link = link_of(event.channel); fetcher_.owns(link))
            fetcher_.on_opened(link);
        },
        [this](const msg::frame_received& event) {
          if (const auto link = link_of(event.channel); fetcher_.owns(link))
            fetcher_.on_frame(link, event.content);
          else
            publisher_.on_frame(link, event.content);
          settle();
        },
        [this](const msg::frame_refused& event) { fetcher_.on_refused(event.call, event.reason); },
        [this](const msg::channel_closed& event) {
          if (const auto link = link_of(event.channel); fetcher_.owns(link))
            fetcher_.on_closed(link, event.reason);
          else
            publisher_.on_closed(link, event.reason);
          settle();
        },
        [this](put_order& order) {
          publisher_.start(std::move(order));
          settle();
        },
        [this](get_order& order) {
          fetcher_.start(std::move(order));
          settle();
        },
        [this](const allocate_order& order) {
          publisher_.start(order);
          settle();
        },
        [this](const retime_order& order) {
          operations_.retime(order, now());
          settle();
        },
        [this](const cancel_order& order) {
          operations_.cancel(order.id);
          settle();
        },
        [this](const release_order& order) {
          publisher_.release(order.id);
          fetcher_.release(order.id);
          settle();
        },
        [this](const drain_order& order) {
          operations_.drain(order, now());
          settle();
        },
        [this](const report_order& order) {
          order.then({pool_.capacity(), pool_.used(), publisher_.quarantined_bytes(),
                      operations_.size(), fetcher_.route_to(order.about), pool_.audit()});
        },
        [this](const continuation& next) {
          next.then();
          settle();
        },
        [this](msg::wakeup) { settle(); },
    };
  }

  void on_exit() override {
    operations_.abandon(fail(errc::internal, "the relay's actor has failed"));
    world_ = {};
  }

private:
  link_id link_of(channel_id channel) {
    const auto from = std::ranges::find_if(
        world_.paths, [this](const relay_path& each) { return each.io == current_sender(); });
    return {static_cast<std::size_t>(from - world_.paths.begin()), channel};
  }

  void settle() {
    pool_.settle();
    operations_.advance(now());
    pool_.settle();
    if (exit_ && operations_.size() == 0)
      return quit(*exit_);
    wake_by(operations_.next_wakeup());
  }

  time_point time() override { return now(); }
  transport& path(std::size_t index) override { return *world_.paths[index].carrier; }

  void post_frame(link_id link, frame content) override {
    send(world_.paths[link.path].io, msg::send_frame{link.channel, std::move(content)});
  }

  void run(std::function<void()> job, std::function<void()> then) override {
    world_.copier->post([mailbox = world_.mailbox, job = std::move(job), then = std::move(then)] {
      job();
      mailbox->post(continuation{then});
    });
  }

  void pull(link_id link, std::shared_ptr<pull_request> wanted,
            std::function<void(status)> then) override {
    const auto finish = [this, then = std::move(then)](const status& outcome) {
      then(outcome);
      settle();
    };
    if (path(link.path).maps_arenas() && wanted->range.size() <= brief_pull_bytes && !wanted->gpu &&
        wanted->source.key.empty()) {
      const auto report = run_transfer(path(link.path), link.channel, *wanted);
      return send(this, continuation{[finish, outcome = report ? status{} : report.error()] {
                    finish(outcome);
                  }});
    }
    request(world_.paths[link.path].io, caf::infinite, msg::pull{link.channel, std::move(wanted)})
        .then(
            [finish](const msg::transferred& done) {
              finish(done.report ? status{} : done.report.error());
            },
            [finish](const caf::error&) { finish(stopped_transport()); });
  }

  void connect(const relay_metadata& sender, std::size_t index, duration timeout,
               std::function<void(result<link_id>)> then) override {
    world_.connector->post([this, mailbox = world_.mailbox, attach = world_.attach, sender,
                            name = world_.paths[index].name, index, timeout,
                            then = std::move(then)] {
      mailbox->post(continuation{[this, ticket = attach(sender, name, timeout), index, then] {
        if (ticket)
          dial(index, *ticket, then);
        else
          then(ticket.error());
      }});
    });
  }

  std::shared_ptr<void> make_lease(operation_id id, std::shared_ptr<void> memory) override {
    return {nullptr, [mailbox = world_.mailbox, id, memory = std::move(memory)](void*) {
              mailbox->post(release_order{id});
            }};
  }

  void dial(std::size_t index, const channel_ticket& ticket,
            const std::function<void(result<link_id>)>& then) {
    request(world_.paths[index].io, caf::infinite,
            msg::dial{ticket, caf::actor_cast<transport_user>(this)})
        .then(
            [this, index, then](const msg::dialed& answer) {
              then(answer.channel
                       ? result<link_id>{link_id{index, *answer.channel}}
                       : error{errc::no_capable_backend, answer.channel.error().message});
              settle();
            },
            [then](const caf::error&) { then(stopped_transport()); });
  }

  relay_environment world_;
  operation_table operations_;
  pool pool_;
  publisher publisher_;
  fetcher fetcher_;
  std::optional<caf::error> exit_;
};

} // namespace

void relay_mailbox::open(const relay_actor& actor) {
  const std::lock_guard lock{mutex_};
  actor_ = caf::actor_cast<caf::strong_actor_ptr>(actor);
}

void relay_mailbox::close() {
  std::unique_lock lock{mutex_};
  const auto last = std::exchange(actor_, nullptr);
  quiet_.wait(lock, [this] { return posting_ == 0; });
  lock.unlock();
}

void relay_mailbox::deliver(caf::mailbox_element_ptr letter) {
  std::unique_lock lock{mutex_};
  if (!actor_ || actor_->get()->getf(caf::abstract_actor::is_terminated_flag))
    return;
  auto* actor = actor_.get();
  ++posting_;
  lock.unlock();
  inline_unit unit{actor->home_system};
  actor->enqueue(std::move(letter), delivery_ == event_delivery::scheduled ? nullptr : &unit);
  unit.run();
  lock.lock();
  if (--posting_ == 0)
    quiet_.notify_all();
}

relay_actor spawn_relay(caf::actor_system& system, relay_environment environment) {
  const auto mailbox = environment.mailbox;
  relay_actor actor = system.spawn<relay>(std::move(environment));
  mailbox->open(actor);
  return actor;
}

} // namespace towpath::detail::relay
