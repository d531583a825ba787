#include <towpath/actors/credit_pool.hpp>

#include <towpath/actors/credit_ledger.hpp>
#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>

namespace towpath {
namespace {

class credit_pool final : public service_actor<credit_pool_actor> {
public:
  credit_pool(caf::actor_config& actor, const credit_pool_config& config)
      : service_actor(actor, "credit pool"), ledger_(config) {}

  behavior_type make_behavior() override {
    when_down([this](const caf::down_msg& down) {
      ledger_.revoke(holder_id{down.source.id()}, now());
      settle();
    });
    return {
        [this](const msg::acquire_credit& wanted) { return acquire(wanted); },
        [this](const msg::release_credit& given) {
          msg::released reply{ledger_.release(sender(), given.lease, now())};
          settle();
          return reply;
        },
        [this](const msg::cancel_acquire& request) {
          ledger_.cancel(sender(), request.tag, now());
          settle();
        },
        [this](msg::renew_credits) {
          ledger_.renew(sender(), now());
          settle();
        },
        [this](msg::get_credit_stats) { return ledger_.stats(); },
        [this](msg::wakeup) {
          ledger_.advance(now());
          settle();
        },
    };
  }

  void on_exit() override {
    for (auto& [lease, promise] : std::exchange(promises_, {}))
      promise.deliver(msg::acquired{fail(errc::cancelled, "the credit pool has stopped")});
  }

private:
  using promise = caf::typed_response_promise<msg::acquired>;

  holder_id sender() { return holder_id{sender_id()}; }

  promise acquire(const msg::acquire_credit& wanted) {
    const holder_id holder{watch_sender()};
    auto reply = make_response_promise<promise>();
    if (holder == holder_id{})
      return reply;
    promises_.emplace(ledger_.acquire({holder, wanted.size, deadline_after(now(), wanted.timeout),
                                       wanted.if_hung, wanted.tag},
                                      now()),
                      reply);
    settle();
    return reply;
  }

  void settle() {
    for (auto& decided : ledger_.take_decisions())
      promises_.extract(decided.lease).mapped().deliver(msg::acquired{std::move(decided.outcome)});
    wake_by(ledger_.next_wakeup());
  }

  credit_ledger ledger_;
  std::map<lease_id, promise> promises_;
};

} // namespace

result<credit_pool_actor> spawn_credit_pool(caf::actor_system& system,
                                            const credit_pool_config& config) {
  TOWPATH_CHECK(credit_ledger::check(config));
  return credit_pool_actor{system.spawn<credit_pool>(config)};
}

} // namespace towpath
