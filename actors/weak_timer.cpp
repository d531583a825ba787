#include <towpath/actors/weak_timer.hpp>

#include <towpath/messages/signatures.hpp>

#include <caf/actor_clock.hpp>
#include <caf/local_actor.hpp>
#include <caf/make_actor.hpp>
#include <caf/monitorable_actor.hpp>

namespace towpath {
namespace {

/// Stands in the clock's schedule in place of the actor.
class weak_receiver final : public caf::monitorable_actor {
public:
  weak_receiver(caf::actor_config& config, caf::weak_actor_ptr target)
      : monitorable_actor(config), target_(std::move(target)) {}

  void enqueue(caf::mailbox_element_ptr letter, caf::execution_unit* unit) override {
    if (const auto target = target_.lock())
      target->enqueue(std::move(letter), unit);
  }

private:
  caf::weak_actor_ptr target_;
};

} // namespace

void schedule_wakeup(caf::local_actor& actor, time_point when) {
  caf::actor_config config;
  actor.clock().schedule_message(
      when,
      caf::make_actor<weak_receiver, caf::strong_actor_ptr>(caf::invalid_actor_id, actor.node(),
                                                            &actor.home_system(), config,
                                                            caf::weak_actor_ptr{actor.ctrl()}),
      caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, msg::wakeup{}));
}

} // namespace towpath
