#pragma once

#include <towpath/actors/event_delivery.hpp>

#include <caf/actor_cast.hpp>
#include <caf/actor_control_block.hpp>
#include <caf/mailbox_element.hpp>

#include <condition_variable>
#include <mutex>

namespace towpath {

/// A way to an actor from any thread. It does not keep the actor alive, and once it is closed it
/// may outlive the actor's system.
class actor_mailbox {
public:
  explicit actor_mailbox(event_delivery delivery = event_delivery::scheduled)
      : delivery_(delivery) {}

  /// Opening it again changes the receiver.
  template <class Handle>
  void open(const Handle& actor) {
    const std::lock_guard lock{mutex_};
    actor_ = caf::actor_cast<caf::strong_actor_ptr>(actor).get();
  }

  /// Waits for posts under way, so an actor that runs inline must not close its own. Later posts
  /// are dropped.
  void close();

  /// Null if it is closed, or the actor is gone.
  caf::strong_actor_ptr receiver() const;

  /// Unless delivery is scheduled, an idle actor runs on the calling thread.
  template <class Message>
  void post(Message message) {
    deliver(caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, std::move(message)));
  }

private:
  void deliver(caf::mailbox_element_ptr letter);

  event_delivery delivery_;
  mutable std::mutex mutex_;
  std::condition_variable quiet_;
  std::size_t posting_ = 0;
  caf::weak_actor_ptr actor_;
};

} // namespace towpath
