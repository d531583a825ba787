#include <towpath/experts/router/router_actor.hpp>

#include <towpath/actors/actor_mailbox.hpp>
#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/experts/router/expert_call.hpp>
#include <towpath/experts/router/gpu_batch.hpp>

#include <caf/event_based_actor.hpp>

namespace towpath::detail::experts {
namespace {

struct host_replied {
  std::uint64_t call = 0;
};

} // namespace
} // namespace towpath::detail::experts

TOWPATH_LOCAL_MESSAGE(detail::experts::host_replied)

namespace towpath::detail::experts {
namespace {

constexpr std::size_t max_calls = 4096;

using router_interface =
    expert_router_actor::extend<msg::event<host_replied>, msg::event<msg::wakeup>>;

class router_actor final : public service_actor<router_interface> {
public:
  router_actor(caf::actor_config& config, std::shared_ptr<router> routes,
               std::shared_ptr<actor_mailbox> mailbox, caf::actor node)
      : service_actor(config, "expert router"), router_(std::move(routes)),
        mailbox_(std::move(mailbox)), node_(std::move(node)) {}

  behavior_type make_behavior() override {
    mailbox_->open(this);
    if (node_)
      monitor(node_);
    when_down([this](const caf::down_msg& down) { on_down(down.source.id()); });
    advance_all();
    return {
        [this](msg::expert_request& wanted) { return submit(wanted); },
        [this](const msg::expert_cancel& wanted) { cancel(sender_id(), wanted.tag); },
        [this](msg::describe_experts) {
          auto reply = describing_.emplace_back(make_response_promise<description_promise>());
          describe();
          return reply;
        },
        [this](host_replied event) {
          if (const auto found = calls_.find(event.call); found != calls_.end())
            advance(found);
        },
        [this](msg::wakeup) { advance_all(); },
    };
  }

  /// Each promise holds this actor, so there are none to deliver when CAF collects it.
  void on_exit() override {
    const auto reason = fail(errc::cancelled, "the expert router has stopped");
    while (!calls_.empty())
      finish(calls_.begin(), reason);
    for (auto& each : std::exchange(describing_, {}))
      each.deliver(msg::experts_described{reason});
    mailbox_->close();
    std::exchange(router_, nullptr)->stop();
    node_ = nullptr;
  }

private:
  using reply_promise = caf::typed_response_promise<msg::expert_reply>;
  using description_promise = caf::typed_response_promise<msg::experts_described>;

  struct call {
    caf::actor_id sender;
    std::uint64_t tag;
    std::shared_ptr<const void> keep_alive;
    std::unique_ptr<expert_call> running;
    reply_promise reply;
  };

  using call_map = std::map<std::uint64_t, call>;

  status check(const token_batch& batch) const {
    // Staging waits for the caller's stream, which an actor must not do.
    if (is_on_gpu(batch))
      return fail(errc::not_implemented,
                  "the expert router's actor takes no tensors on a GPU; copy them to the CPU, or "
                  "call experts::forward");
    if (calls_.size() == max_calls)
      return fail(errc::overloaded, "the expert router has {} calls under way, which is the limit",
                  max_calls);
    return {};
  }

  reply_promise submit(msg::expert_request& wanted) {
    const auto sender = watch_sender();
    auto reply = make_response_promise<reply_promise>();
    token_batch batch{wanted.layer, std::move(wanted.x), std::move(wanted.expert_ids),
                      std::move(wanted.weights), std::move(wanted.out)};
    if (auto refused = check(batch); !refused) {
      reply.deliver(msg::expert_reply{std::move(refused)});
      return reply;
    }
    const auto number = ++last_call_;
    auto running = std::make_unique<expert_call>(
        router_, std::move(batch),
        call_options{wanted.timeout, {wanted.traceparent, wanted.tracestate}, wanted.request_id},
        [mailbox = mailbox_, number] { mailbox->post(host_replied{number}); });
    advance(calls_
                .emplace(number, call{sender, wanted.tag, std::move(wanted.keep_alive),
                                      std::move(running), reply})
                .first);
    return reply;
  }

  void advance(call_map::iterator each) {
    if (auto outcome = each->second.running->advance())
      finish(each, std::move(*outcome));
    else
      wake_by(each->second.running->next_wakeup());
  }

  void finish(call_map::iterator each, status outcome) {
    auto reply = std::move(each->second.reply);
    calls_.erase(each);
    reply.deliver(msg::expert_reply{std::move(outcome)});
  }

  void cancel(caf::actor_id sender, std::optional<std::uint64_t> tag) {
    for (auto next = calls_.begin(); next != calls_.end();)
      if (const auto each = next++;
          each->second.sender == sender && (!tag || each->second.tag == *tag))
        finish(each, fail(errc::cancelled, "the call was cancelled"));
  }

  void on_down(caf::actor_id gone) {
    if (node_ && gone == node_.id())
      return quit(caf::exit_reason::user_shutdown);
    cancel(gone, std::nullopt);
  }

  void advance_all() {
    wake_by(router_->advance());
    describe();
    for (auto next = calls_.begin(); next != calls_.end();)
      if (const auto each = next++; each->second.running->next_wakeup() <= now())
        advance(each);
      else
        wake_by(each->second.running->next_wakeup());
  }

  void describe() {
    if (describing_.empty() || router_->is_connecting())
      return;
    const auto usable = router_->check_usable();
    const msg::experts_described description{usable ? result<experts_model>{router_->model()}
                                                    : usable.error(),
                                             router_->hosts(), router_->counters()};
    for (auto& each : std::exchange(describing_, {}))
      each.deliver(description);
  }

  std::shared_ptr<router> router_;
  std::shared_ptr<actor_mailbox> mailbox_;
  caf::actor node_;
  call_map calls_;
  std::uint64_t last_call_ = 0;
  std::vector<description_promise> describing_;
};

} // namespace

result<expert_router_actor> spawn_router(caf::actor_system& system, client_environment world,
                                         const std::vector<expert_host>& hosts,
                                         const experts_options& options, const caf::actor& node) {
  const auto mailbox = std::make_shared<actor_mailbox>();
  TOWPATH_TRY(routes, router::create(std::move(world), hosts, options,
                                     [mailbox] { mailbox->post(msg::wakeup{}); }));
  return expert_router_actor{system.spawn<router_actor>(std::move(routes), mailbox, node)};
}

} // namespace towpath::detail::experts
