#include <towpath/transports/io_actor.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>

#include <algorithm>
#include <deque>
#include <map>

namespace towpath {
namespace {

/// An executor's report to the I/O actor.
struct pull_ended {
  channel_id channel{};
  std::uint64_t number = 0;
  result<transfer_report> report;
};

} // namespace
} // namespace towpath

TOWPATH_LOCAL_MESSAGE(pull_ended)

namespace towpath {
namespace {

using io_interface = transport_actor::extend<msg::event<pull_ended>>;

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
    when_down([this](const caf::down_msg& down) { drop_user(down.source); });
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
        [this](const msg::pull& order) { return add_pull(order); },
        [this](pull_ended& ended) { end_pull(ended); },
    };
  }

  void on_exit() override {
    stop_pulls();
    path_->stop();
    // Waits for the pulls that have begun.
    executor_ = nullptr;
    path_ = nullptr;
    const auto reason = fail(errc::peer_lost, "the transport has stopped");
    each_pull({}, [&reason](pending_pull& each) { each.reply.deliver(msg::transferred{reason}); });
    pulls_.clear();
    for (const auto& [channel, user] : std::exchange(users_, {}))
      send(user, msg::channel_closed{channel, reason});
  }

private:
  using promise = caf::typed_response_promise<msg::transferred>;

  struct pending_pull {
    std::shared_ptr<pull_request> request;
    promise reply;
  };

  /// One channel's pulls that have not ended.
  struct pull_queue {
    std::map<std::uint64_t, pending_pull> running;
    std::deque<pending_pull> waiting;
  };

  template <class Event>
  void forward(Event event) {
    if (const auto user = users_.find(event.channel); user != users_.end())
      send(user->second, std::move(event));
  }

  void adopt(channel_id channel, const transport_user& user) {
    users_.emplace(channel, user);
    watch(caf::actor_cast<caf::strong_actor_ptr>(user));
  }

  void drop_user(const caf::actor_addr& gone) {
    for (const auto& [channel, user] : users_) {
      if (user.id() != gone.id())
        continue;
      stop_pulls(channel);
      path_->close(channel, fail(errc::peer_lost, "the channel's actor has ended"));
    }
  }

  promise add_pull(const msg::pull& order) {
    auto reply = make_response_promise<promise>();
    if (!executor_) {
      reply.deliver(msg::transferred{fail(errc::not_implemented, "this side only serves")});
      return reply;
    }
    if (exit_)
      order.request->gate.stop();
    auto& queue = pulls_[order.channel];
    queue.waiting.push_back({order.request, reply});
    start_pulls(order.channel, queue);
    return reply;
  }

  bool can_start_next(const pull_queue& queue) const {
    if (queue.waiting.empty() || queue.running.size() == max_pulls_per_channel)
      return false;
    return queue.running.empty() || running_pulls_ < max_shared_pull_threads ||
           path_->is_asynchronous();
  }

  void start_pulls(channel_id channel, pull_queue& queue) {
    for (; can_start_next(queue); queue.waiting.pop_front()) {
      const auto number = ++last_pull_;
      const auto& next = queue.running[number] = std::move(queue.waiting.front());
      ++running_pulls_;
      post_transfer(path_, channel, next.request, *executor_,
                    [channel, number, self = caf::actor_cast<io_interface>(this)](auto report) {
                      caf::anon_send(self, pull_ended{channel, number, std::move(report)});
                    });
    }
  }

  void end_pull(pull_ended& ended) {
    auto& queue = pulls_.at(ended.channel);
    queue.running.extract(ended.number)
        .mapped()
        .reply.deliver(msg::transferred{std::move(ended.report)});
    --running_pulls_;
    start_pulls(ended.channel, queue);
    if (queue.running.empty())
      pulls_.erase(ended.channel);
    quit_if_drained();
  }

  template <class Visit>
  void each_pull(std::optional<channel_id> only, Visit visit) {
    for (auto& [channel, queue] : pulls_) {
      if (channel != only.value_or(channel))
        continue;
      for (auto& [number, each] : queue.running)
        visit(each);
      std::ranges::for_each(queue.waiting, visit);
    }
  }

  void stop_pulls(std::optional<channel_id> only = std::nullopt) {
    each_pull(only, [](const pending_pull& each) { each.request->gate.stop(); });
  }

  void begin_exit(const caf::exit_msg& exit) {
    exit_ = exit.reason;
    stop_pulls();
    quit_if_drained();
  }

  void quit_if_drained() {
    if (!exit_ || !pulls_.empty())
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
  std::map<channel_id, pull_queue> pulls_;
  std::uint64_t last_pull_ = 0;
  unsigned running_pulls_ = 0;
  std::optional<caf::error> exit_;
};

} // namespace

transport_actor spawn_io_actor(caf::actor_system& system, std::shared_ptr<transport> path,
                               std::shared_ptr<executor> transfers, event_delivery delivery) {
  return system.spawn<io_actor>(std::move(path), std::move(transfers), delivery);
}

} // namespace towpath
