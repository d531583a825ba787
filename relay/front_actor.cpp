#include <towpath/relay/front_actor.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/relay/driver.hpp>
#include <towpath/relay/operation_table.hpp>

namespace towpath::detail::relay {
namespace {

// Beyond this many, the oldest puts that have ended and that nobody has asked about are forgotten.
constexpr std::size_t max_remembered_puts = 2 * max_operations;

template <class Reply>
using promise = caf::typed_response_promise<Reply>;

msg::relay_done outcome_of(relay_completion& ended) {
  return {ended.outcome()};
}

msg::relay_lent tensors_of(relay_completion& ended) {
  if (const auto outcome = ended.outcome(); !outcome)
    return {outcome.error()};
  return {ended.take_tensors()};
}

submitter::completion_ptr failed(const error& reason) {
  auto completion = std::make_shared<relay_completion>();
  completion->end(reason);
  return completion;
}

submitter::completion_ptr completion_of(const result<submission>& started) {
  return started ? started->completion : failed(started.error());
}

/// Turns requests into calls on the submitter, and completions into replies. It is apart from the
/// driver, which I/O actors and timers refer to, so that it ends with the user's last handle.
class front_actor final : public service_actor<relay_actor> {
public:
  front_actor(caf::actor_config& config, std::shared_ptr<submitter> calls, caf::actor supervisor)
      : service_actor(config, "relay"), calls_(std::move(calls)),
        supervisor_(std::move(supervisor)) {}

  behavior_type make_behavior() override {
    monitor(supervisor_);
    when_down([this](const caf::down_msg& down) { on_down(down); });
    set_exit_handler([this](const caf::exit_msg& exit) {
      exit_ = exit.reason;
      send_exit(supervisor_, caf::exit_reason::user_shutdown);
    });
    return {
        [this](msg::relay_put& wanted) { return put(wanted); },
        [this](const msg::relay_wait& wanted) { return wait(wanted); },
        [this](msg::relay_get& wanted) {
          const auto completion = completion_of(calls_->get(
              wanted.metadata, std::move(wanted.destinations), wanted.options, origin(wanted.tag)));
          hold(*completion, std::move(wanted.keep_alive));
          return reply_when(completion, outcome_of);
        },
        [this](const msg::relay_borrow& wanted) {
          return reply_when(
              completion_of(calls_->borrow(wanted.metadata, wanted.options, origin(wanted.tag))),
              tensors_of);
        },
        [this](const msg::relay_allocate& wanted) {
          return reply_when(completion_of(calls_->allocate(wanted.type, wanted.shape,
                                                           wanted.timeout, origin(wanted.tag))),
                            tensors_of);
        },
        [this](const msg::relay_cancel& wanted) {
          return reply_when(calls_->cancel_actor(sender_id(), wanted.tag), outcome_of);
        },
        [this](const msg::relay_cleanup& wanted) {
          return reply_when(calls_->cleanup(wanted.request_id), outcome_of);
        },
        [this](msg::relay_get_stats) {
          const auto report = std::make_shared<relay_report>();
          return reply_when(calls_->report({}, report), [report](relay_completion& ended) {
            const auto outcome = ended.outcome();
            return outcome ? msg::relay_stats_reply{report->stats}
                           : msg::relay_stats_reply{outcome.error()};
          });
        },
    };
  }

  /// The message is anonymous, since this actor may be in the middle of being collected.
  void on_exit() override {
    caf::anon_send_exit(std::exchange(supervisor_, nullptr), caf::exit_reason::user_shutdown);
    puts_.clear();
  }

private:
  struct remembered_put {
    caf::actor_id owner;
    submitter::completion_ptr completion;
  };

  operation_origin origin(std::uint64_t tag) { return {watch_sender(), tag}; }

  msg::relay_published put(msg::relay_put& wanted) {
    auto options = std::move(wanted.options);
    if (options.keep_alive.use_count() == 0)
      options.keep_alive = wanted.keep_alive;
    auto started = calls_->put(std::move(wanted.tensors), options, origin(wanted.tag));
    if (!started)
      return {started.error()};
    hold(*started->completion, std::move(wanted.keep_alive));
    puts_.emplace(started->id, remembered_put{sender_id(), started->completion});
    for (auto next = puts_.begin(); puts_.size() > max_remembered_puts && next != puts_.end();)
      next =
          next->second.completion->reached(relay_step::ended) ? puts_.erase(next) : std::next(next);
    return {std::move(started->metadata)};
  }

  promise<msg::relay_done> wait(const msg::relay_wait& wanted) {
    const auto found = puts_.find(wanted.put);
    if (found == puts_.end())
      return reply_when(
          failed(fail(errc::not_found,
                      "the relay has no put {}: its end has been asked for, or its actor has ended",
                      wanted.put)),
          outcome_of);
    const auto completion = found->second.completion;
    if (wanted.step == relay_step::ended)
      puts_.erase(found);
    return reply_when(completion, outcome_of, wanted.step);
  }

  /// Keeps `owner` and this actor alive until the operation has ended.
  void hold(relay_completion& completion, std::shared_ptr<void> owner) {
    completion.when(relay_step::ended,
                    [self = caf::strong_actor_ptr{ctrl()}, owner = std::move(owner)] {});
  }

  /// Answers the request in hand. A promise may only be kept by its own actor, so the reply is put
  /// into the requester's mailbox directly. That works on any thread, saves a turn of this actor,
  /// and leaves it to the scheduler to run the requester.
  template <class Make, class Reply = std::invoke_result_t<Make, relay_completion&>>
  promise<Reply> reply_when(const submitter::completion_ptr& completion, const Make& make,
                            relay_step step = relay_step::ended) {
    completion->when(step, [completion, make, self = caf::strong_actor_ptr{ctrl()},
                            to = current_sender(), id = current_message_id().response_id()] {
      if (to)
        to->enqueue(caf::make_mailbox_element(self, id, {}, make(*completion)), nullptr);
    });
    return make_response_promise<promise<Reply>>();
  }

  void on_down(const caf::down_msg& down) {
    if (down.source == supervisor_)
      return quit(exit_.value_or(down.reason));
    const auto gone = down.source.id();
    std::erase_if(puts_, [gone](const auto& each) { return each.second.owner == gone; });
    calls_->cancel_actor(gone, std::nullopt);
  }

  std::shared_ptr<submitter> calls_;
  caf::actor supervisor_;
  std::map<operation_id, remembered_put> puts_;
  std::optional<caf::error> exit_;
};

} // namespace

spawned_relay spawn_relay(caf::actor_system& system, environment world) {
  auto running = start_driver(system, std::move(world));
  const relay_actor handle = system.spawn<front_actor>(running.calls, running.supervisor);
  running.actors.push_back(caf::actor_cast<caf::actor>(handle));
  return {handle, std::move(running.handler), std::move(running.actors)};
}

} // namespace towpath::detail::relay
