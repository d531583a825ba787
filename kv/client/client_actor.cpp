#include <towpath/kv/client/client_actor.hpp>

#include <towpath/actors/actor_mailbox.hpp>
#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>

namespace towpath::kv {
namespace {

// These three come from the driver's threads.
struct call_ended {
  std::uint64_t number = 0;
};

struct layer_copied {
  std::uint64_t number = 0;
  std::size_t layer = 0;
};

struct timer_wanted {
  time_point due;
};

} // namespace
} // namespace towpath::kv

TOWPATH_LOCAL_MESSAGE(kv::call_ended)
TOWPATH_LOCAL_MESSAGE(kv::layer_copied)
TOWPATH_LOCAL_MESSAGE(kv::timer_wanted)

namespace towpath::kv {
namespace {

using client_interface = kv_worker_actor::extend<msg::event<call_ended>, msg::event<layer_copied>,
                                                 msg::event<timer_wanted>, msg::event<msg::wakeup>>;

class client final : public service_actor<client_interface> {
public:
  client(caf::actor_config& config, kv_client_settings settings, kv_worker_parts worker,
         const caf::actor& node)
      : service_actor(config, "KV client"), worker_(std::move(worker)), node_(node.address()),
        driver_(std::make_shared<kv_driver>(std::move(settings), [mailbox = mailbox_](auto due) {
          mailbox->post(timer_wanted{due});
        })) {}

  behavior_type make_behavior() override {
    mailbox_->open(ctrl());
    when_down([this](const caf::down_msg& down) { on_down(down.source.id()); });
    set_exit_handler([this](const caf::exit_msg& exit) {
      stop(exit.reason, fail(errc::cancelled, "the KV client has stopped"));
    });
    if (const auto node = caf::actor_cast<caf::actor>(node_))
      monitor(node);
    else if (node_ != nullptr)
      on_down(node_.id());
    driver_->connect();
    if (worker_.join)
      joining_ = start(*worker_.join, {});
    return {
        [this](msg::kv_request& wanted) { return submit(std::move(wanted.call), wanted.tag); },
        [this](const msg::kv_cancel& wanted) { cancel(sender_id(), wanted.tag); },
        [this](const msg::kv_release& given) {
          if (holders_.erase(given.lease) != 0)
            static_cast<void>(driver_->release(given.lease));
        },
        [this](const msg::kv_transfer_request& wanted) { return transfer(wanted); },
        [this](const msg::kv_await_layer& wanted) { return await_layer(wanted); },
        [this](msg::kv_await_group) {
          auto reply = make_response_promise<promise>();
          if (const auto found = calls_.find(joining_); found != calls_.end())
            found->second.replies.push_back(reply);
          else
            reply.deliver(msg::kv_reply{joined_});
          return reply;
        },
        [this](call_ended event) { answer(event.number); },
        [this](layer_copied event) {
          if (const auto found = calls_.find(event.number); found != calls_.end())
            found->second.reach(event.layer + 1);
        },
        [this](timer_wanted event) { wake_by(event.due); },
        [this](msg::wakeup) { driver_->advance(); },
    };
  }

  void on_exit() override {
    mailbox_->close();
    driver_->close();
    // Calls are left only if it was killed.
    while (!calls_.empty())
      answer(calls_.begin()->first);
    worker_ = {};
  }

private:
  using promise = caf::typed_response_promise<msg::kv_reply>;
  using layer_promise = caf::typed_response_promise<msg::kv_layer_reached>;

  struct call_in_flight {
    caf::actor_id sender = 0;
    std::uint64_t tag = 0;
    std::vector<promise> replies;
    std::shared_ptr<kv_driver::pending> work;
    std::size_t layers_copied = 0;
    std::multimap<std::size_t, layer_promise> awaited;

    void reach(std::size_t layers) {
      layers_copied = layers;
      while (!awaited.empty() && (awaited.begin()->first < layers || layers == SIZE_MAX))
        awaited.extract(awaited.begin()).mapped().deliver(msg::kv_layer_reached{});
    }
  };

  std::uint64_t start(kv_call call, call_in_flight caller) {
    const auto lease = call.lease;
    const auto number = ++last_number_;
    caller.work = driver_->submit(std::move(call), false);
    driver_->on_done(*caller.work,
                     [mailbox = mailbox_, number] { mailbox->post(call_ended{number}); });
    calls_.emplace(number, std::move(caller));
    if (lease != lease_id{} && !driver_->holds(lease))
      holders_.erase(lease);
    return number;
  }

  promise submit(result<kv_call> call, std::uint64_t tag) {
    const auto sender = watch_sender();
    auto reply = make_response_promise<promise>();
    if (call)
      start(std::move(*call), {sender, tag, {reply}});
    else
      reply.deliver(msg::kv_reply{call.error()});
    return reply;
  }

  promise transfer(const msg::kv_transfer_request& wanted) {
    auto call = worker_.pools.call_for(wanted.order);
    if (call && wanted.order.by_layer)
      call->on_layer = [mailbox = mailbox_, number = last_number_ + 1](std::size_t layer) {
        mailbox->post(layer_copied{number, layer});
      };
    return submit(std::move(call), wanted.tag);
  }

  layer_promise await_layer(const msg::kv_await_layer& wanted) {
    const auto found = std::ranges::find_if(calls_, [&, sender = sender_id()](const auto& each) {
      return each.second.sender == sender && each.second.tag == wanted.tag;
    });
    auto reply = make_response_promise<layer_promise>();
    if (found == calls_.end() || wanted.layer < found->second.layers_copied)
      reply.deliver(msg::kv_layer_reached{});
    else
      found->second.awaited.emplace(wanted.layer, reply);
    return reply;
  }

  void answer(std::uint64_t number) {
    auto ended = std::move(calls_.extract(number).mapped());
    const auto& outcome = ended.work->outcome;
    if (number == joining_)
      joined_ = outcome;
    if (outcome && outcome->lease != lease_id{})
      holders_.emplace(outcome->lease, ended.sender);
    // A sender that ended while its lease was on the way will never give it back.
    if (ended.sender != 0 && !is_watched(ended.sender))
      release_all(ended.sender);
    ended.reach(SIZE_MAX);
    for (auto& reply : ended.replies)
      reply.deliver(msg::kv_reply{outcome});
    quit_if_drained();
  }

  void cancel(caf::actor_id sender, std::optional<std::uint64_t> tag) {
    for (const auto& [number, each] : calls_)
      if (number != joining_ && each.sender == sender && each.tag == tag.value_or(each.tag))
        driver_->cancel(*each.work);
  }

  void release_all(caf::actor_id holder) {
    std::erase_if(holders_, [&](const auto& held) {
      if (held.second == holder)
        static_cast<void>(driver_->release(held.first));
      return held.second == holder;
    });
  }

  void on_down(caf::actor_id gone) {
    if (node_ != nullptr && gone == node_.id())
      return stop(caf::exit_reason::user_shutdown, fail(errc::peer_lost, "the node has stopped"));
    cancel(gone, std::nullopt);
    release_all(gone);
  }

  void stop(caf::error exit, const error& reason) {
    exit_ = std::move(exit);
    driver_->shut(reason);
    quit_if_drained();
  }

  void quit_if_drained() {
    if (exit_ && calls_.empty())
      quit(*exit_);
  }

  kv_worker_parts worker_;
  caf::actor_addr node_;
  std::shared_ptr<actor_mailbox> mailbox_ = std::make_shared<actor_mailbox>();
  std::shared_ptr<kv_driver> driver_;
  std::uint64_t last_number_ = 0;
  std::map<std::uint64_t, call_in_flight> calls_;
  std::uint64_t joining_ = 0;
  result<kv_outcome> joined_{kv_outcome{.blocks = 1}};
  std::map<lease_id, caf::actor_id> holders_;
  std::optional<caf::error> exit_;
};

} // namespace

kv_worker_actor spawn_client(caf::actor_system& system, kv_client_settings settings,
                             kv_worker_parts worker, caf::actor node) {
  return system.spawn<client>(std::move(settings), std::move(worker), std::move(node));
}

} // namespace towpath::kv
