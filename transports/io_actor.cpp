#include <towpath/transports/io_actor.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>

#include <map>
#include <set>

namespace towpath {
namespace {

/// An executor's report to the I/O actor.
struct transfer_ended {
  std::uint64_t number = 0;
  result<transfer_report> report;
};

} // namespace
} // namespace towpath

TOWPATH_LOCAL_MESSAGE(transfer_ended)

namespace towpath {
namespace {

using io_interface = transport_actor::extend<msg::event<transfer_ended>>;

/// Turns a transport's events into messages for its actor.
class event_mailer final : public transport_events {
public:
  event_mailer(caf::strong_actor_ptr actor, event_delivery delivery)
      : actor_(std::move(actor)), unit_(actor_->home_system),
        inline_(delivery == event_delivery::inline_on_poller) {}

  void on_opened(channel_id channel) override { post(msg::channel_opened{channel}); }

  void on_frame(channel_id channel, frame content) override {
    post(msg::frame_received{channel, std::move(content)});
  }

  void on_closed(channel_id channel, const error& reason) override {
    post(msg::channel_closed{channel, reason});
  }

private:
  template <class Event>
  void post(Event event) {
    actor_->enqueue(
        caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, std::move(event)),
        inline_ ? &unit_ : nullptr);
    unit_.run();
  }

  caf::strong_actor_ptr actor_;
  inline_unit unit_;
  bool inline_;
};

class io_actor final : public service_actor<io_interface> {
public:
  io_actor(caf::actor_config& config, std::shared_ptr<transport> path,
           std::shared_ptr<executor> transfers, event_delivery delivery)
      : service_actor(config, "I/O actor"), path_(std::move(path)), executor_(std::move(transfers)),
        delivery_(delivery) {}

  behavior_type make_behavior() override {
    path_->start(std::make_shared<event_mailer>(ctrl(), delivery_));
    set_down_handler([this](const caf::down_msg& down) { drop_user(down.source); });
    set_exit_handler([this](caf::exit_msg& exit) { begin_exit(exit); });
    return {
        [this](const msg::channel_opened& event) { forward(event); },
        [this](msg::frame_received& event) { forward(std::move(event)); },
        [this](const msg::frame_refused& event) { forward(event); },
        [this](const msg::channel_closed& event) {
          forward(event);
          users_.erase(event.channel);
        },
        [this](const msg::invite& request) {
          auto made = path_->invite();
          if (!made)
            return msg::invited{made.error()};
          adopt(made->channel, request.user);
          return msg::invited{std::move(made->ticket)};
        },
        [this](const msg::dial& request) {
          const auto channel = path_->dial(request.ticket);
          if (channel)
            adopt(*channel, request.user);
          return msg::dialed{channel};
        },
        [this](msg::send_frame& request) {
          const bool expects_reply = request.content.kind == frame_kind::request;
          const auto call = request.content.call;
          const auto sent = path_->send(request.channel, std::move(request.content));
          if (!sent && expects_reply)
            forward(msg::frame_refused{request.channel, call, sent.error()});
        },
        [this](const msg::close_channel& request) {
          path_->close(request.channel, fail(errc::cancelled, "the channel was closed"));
        },
        [this](const msg::transfer& order) { return start_transfer(order); },
        [this](const msg::pull& order) { return start_transfer(order); },
        [this](transfer_ended& ended) {
          running_.extract(ended.number)
              .mapped()
              .reply.deliver(msg::transferred{std::move(ended.report)});
          quit_if_drained();
        },
    };
  }

  void on_exit() override {
    stop_transfers();
    path_->stop();
    // Waits for the transfers that have begun.
    executor_ = nullptr;
    path_ = nullptr;
    const auto reason = fail(errc::peer_lost, "the transport has stopped");
    for (auto& [number, each] : std::exchange(running_, {}))
      each.reply.deliver(msg::transferred{reason});
    for (const auto& [channel, user] : std::exchange(users_, {}))
      send(user, msg::channel_closed{channel, reason});
  }

private:
  using promise = caf::typed_response_promise<msg::transferred>;

  struct running_transfer {
    channel_id channel;
    std::shared_ptr<stop_gate> gate;
    promise reply;
  };

  template <class Event>
  void forward(Event event) {
    if (const auto user = users_.find(event.channel); user != users_.end())
      send(user->second, std::move(event));
  }

  void adopt(channel_id channel, const transport_user& user) {
    users_.emplace(channel, user);
    if (monitored_.insert(user.id()).second)
      monitor(user);
  }

  void drop_user(const caf::actor_addr& gone) {
    monitored_.erase(gone.id());
    for (const auto& [channel, user] : users_) {
      if (user.id() != gone.id())
        continue;
      stop_transfers(channel);
      path_->close(channel, fail(errc::peer_lost, "the channel's actor has ended"));
    }
  }

  template <class Order>
  promise start_transfer(const Order& order) {
    auto reply = make_response_promise<promise>();
    const auto number = ++last_transfer_;
    running_.emplace(number,
                     running_transfer{order.channel, {order.request, &order.request->gate}, reply});
    if (exit_)
      order.request->gate.stop();
    post_transfer(
        path_, order.channel, order.request, *executor_,
        [number, self = caf::actor_cast<io_interface>(this)](result<transfer_report> report) {
          caf::anon_send(self, transfer_ended{number, std::move(report)});
        });
    return reply;
  }

  void stop_transfers(std::optional<channel_id> only = std::nullopt) {
    for (auto& [number, each] : running_)
      if (each.channel == only.value_or(each.channel))
        each.gate->stop();
  }

  void begin_exit(const caf::exit_msg& exit) {
    exit_ = exit.reason;
    stop_transfers();
    quit_if_drained();
  }

  void quit_if_drained() {
    if (!exit_ || !running_.empty())
      return;
    if (dynamic_cast<inline_unit*>(context()) == nullptr)
      return quit(*exit_);
    // Ending joins the poller, so it must happen on another thread.
    clock().schedule_message(now(), ctrl(),
                             caf::make_mailbox_element(nullptr, caf::make_message_id(), {},
                                                       caf::exit_msg{address(), *exit_}));
  }

  std::shared_ptr<transport> path_;
  std::shared_ptr<executor> executor_;
  event_delivery delivery_;
  std::map<channel_id, transport_user> users_;
  std::set<caf::actor_id> monitored_;
  std::map<std::uint64_t, running_transfer> running_;
  std::uint64_t last_transfer_ = 0;
  std::optional<caf::error> exit_;
};

} // namespace

transport_actor spawn_io_actor(caf::actor_system& system, std::shared_ptr<transport> path,
                               std::shared_ptr<executor> transfers, event_delivery delivery) {
  return system.spawn<io_actor>(std::move(path), std::move(transfers), delivery);
}

} // namespace towpath
