#include <towpath/actors/actor_mailbox.hpp>

#include <towpath/actors/inline_unit.hpp>

#include <caf/abstract_actor.hpp>

namespace towpath {

void actor_mailbox::close() {
  std::unique_lock lock{mutex_};
  actor_ = nullptr;
  quiet_.wait(lock, [this] { return posting_ == 0; });
}

caf::strong_actor_ptr actor_mailbox::receiver() const {
  const std::lock_guard lock{mutex_};
  return actor_.lock();
}

void actor_mailbox::deliver(caf::mailbox_element_ptr letter) {
  std::unique_lock lock{mutex_};
  // The letter owns the reference. If this thread dropped the last one, the actor would end here,
  // on what may be a thread that its end has to join.
  letter->sender = actor_.lock();
  auto* actor = letter->sender.get();
  if (actor == nullptr || actor->get()->getf(caf::abstract_actor::is_terminated_flag))
    return lock.unlock();
  ++posting_;
  lock.unlock();
  inline_unit unit{actor->home_system};
  actor->enqueue(std::move(letter), delivery_ == event_delivery::scheduled ? nullptr : &unit);
  unit.run();
  lock.lock();
  if (--posting_ == 0)
    quiet_.notify_all();
}

} // namespace towpath
