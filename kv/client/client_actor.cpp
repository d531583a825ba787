#include <towpath/kv/client/client_actor.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/kv/client/client_session.hpp>

namespace towpath::kv {
namespace {

using client_interface =
    kv_client_actor::extend_with<transport_user>::extend<msg::event<msg::wakeup>>;

class client final : public service_actor<client_interface> {
public:
  client(caf::actor_config& config, block_geometry geometry, client_route route)
      : service_actor(config, "KV client"), session_(std::move(geometry)),
        route_(std::move(route)) {}

  behavior_type make_behavior() override {
    connect();
    set_down_handler([this](const caf::down_msg& down) { on_down(down.source.id()); });
    set_exit_handler([this](const caf::exit_msg& exit) {
      exit_ = exit.reason;
      lose(fail(errc::cancelled, "the KV client has stopped"));
    });
    return {
        [this](const msg::kv_request& wanted) { return submit(wanted); },
        [this](const msg::kv_cancel& wanted) {
          cancel(current_sender() ? current_sender()->id() : 0, wanted.tag);
          settle();
        },
        [this](const msg::kv_release& given) {
          if (holders_.erase(given.lease) != 0)
            static_cast<void>(session_.release(given.lease));
          settle();
        },
        [this](const msg::channel_opened& event) {
          channel_ = event.channel;
          settle();
        },
        [this](const msg::frame_received& event) {
          session_.on_frame(event.content, now());
          settle();
        },
        [this](const msg::frame_refused& event) {
          session_.on_refused(event.call, event.reason);
          settle();
        },
        [this](const msg::channel_closed& event) { lose(about("lost the node", event.reason)); },
        [this](msg::wakeup) {
          session_.advance(now());
          settle();
        },
    };
  }

  void on_exit() override {
    route_ = {};
    callers_.clear();
  }

private:
  using promise = caf::typed_response_promise<msg::kv_reply>;

  struct caller {
    caf::actor_id actor;
    std::uint64_t tag;
    promise reply;
  };

  void connect() {
    monitor(route_.own_io);
    request(route_.node_io, caf::infinite, msg::invite{route_.leader})
        .then(
            [this](msg::invited& answer) {
              if (!answer.ticket)
                return lose(answer.ticket.error());
              dial(*answer.ticket);
            },
            [this](const caf::error&) { lose(fail(errc::peer_lost, "the node has stopped")); });
  }

  void dial(const channel_ticket& ticket) {
    request(route_.own_io, caf::infinite, msg::dial{ticket, caf::actor_cast<transport_user>(this)})
        .then([this](const msg::dialed& answer) {
          if (!answer.channel)
            lose(answer.channel.error());
        });
  }

  promise submit(const msg::kv_request& wanted) {
    const auto sender = current_sender();
    if (sender && monitored_.insert(sender->id()).second)
      monitor(sender);
    auto reply = make_response_promise<promise>();
    callers_.emplace(session_.submit(wanted.call, now()),
                     caller{sender ? sender->id() : 0, wanted.tag, reply});
    if (!session_.holds(wanted.call.lease))
      holders_.erase(wanted.call.lease);
    settle();
    return reply;
  }

  void cancel(caf::actor_id actor, std::optional<std::uint64_t> tag) {
    for (const auto& [operation, each] : callers_)
      if (each.actor == actor && each.tag == tag.value_or(each.tag))
        session_.cancel(operation);
  }

  void on_down(caf::actor_id gone) {
    if (gone == route_.own_io.id()) {
      exit_ = caf::exit_reason::user_shutdown;
      return lose(fail(errc::peer_lost, "the node has stopped"));
    }
    monitored_.erase(gone);
    cancel(gone, std::nullopt);
    std::erase_if(holders_, [&](const auto& held) {
      if (held.second == gone)
        static_cast<void>(session_.release(held.first));
      return held.second == gone;
    });
    settle();
  }

  void lose(const error& reason) {
    session_.on_lost(reason);
    unsent_.clear();
    settle();
  }

  void settle() {
    auto effects = session_.take_effects();
    std::ranges::move(effects.frames, std::back_inserter(unsent_));
    if (channel_)
      for (auto& content : std::exchange(unsent_, {}))
        send(route_.own_io, msg::send_frame{*channel_, std::move(content)});
    for (const auto& order : effects.transfers)
      start_transfer(order);
    for (auto& ended : effects.endings)
      answer(ended);
    wake_by(session_.next_wakeup());
    if (exit_ && session_.idle())
      quit(*exit_);
  }

  void start_transfer(const client_session::transfer_order& order) {
    const auto finish = [this, operation = order.operation](result<transfer_report> report) {
      session_.on_transferred(operation, std::move(report), now());
      settle();
    };
    request(route_.own_io, caf::infinite, msg::transfer{*channel_, order.request})
        .then([finish](msg::transferred& done) { finish(std::move(done.report)); },
              [finish](const caf::error&) {
                finish(fail(errc::peer_lost, "the transport has stopped"));
              });
  }

  void answer(client_session::ending& ended) {
    auto asked = std::move(callers_.extract(ended.operation).mapped());
    if (ended.outcome && ended.outcome->lease != lease_id{})
      holders_.emplace(ended.outcome->lease, asked.actor);
    asked.reply.deliver(msg::kv_reply{std::move(ended.outcome)});
  }

  client_session session_;
  client_route route_;
  std::optional<channel_id> channel_;
  std::vector<frame> unsent_;
  std::map<operation_id, caller> callers_;
  std::map<lease_id, caf::actor_id> holders_;
  std::set<caf::actor_id> monitored_;
  std::optional<caf::error> exit_;
};

} // namespace

kv_client_actor spawn_client(caf::actor_system& system, block_geometry geometry,
                             client_route route) {
  return system.spawn<client>(std::move(geometry), std::move(route));
}

} // namespace towpath::kv
