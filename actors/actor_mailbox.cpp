#include <towpath/actors/actor_mailbox.hpp>

#include <towpath/actors/inline_unit.hpp>

#include <caf/abstract_actor.hpp>

namespace towpath {
namespace {

/// A letter that keeps its receiver alive. Its `sender` would not do for that: CAF's `enqueue`
/// makes a copy of that, which is the last reference if the receiver is done before it returns.
class holding_letter final : public caf::mailbox_element {
public:
  holding_letter(caf::strong_actor_ptr receiver, caf::mailbox_element_ptr letter)
      : receiver_(std::move(receiver)), letter_(std::move(letter)) {}

  caf::type_erased_tuple& content() override { return letter_->content(); }
  const caf::type_erased_tuple& content() const override { return letter_->content(); }
  caf::message move_content_to_message() override { return letter_->move_content_to_message(); }
  caf::message copy_content_to_message() const override {
    return letter_->copy_content_to_message();
  }

private:
  caf::strong_actor_ptr receiver_;
  caf::mailbox_element_ptr letter_;
};

} // namespace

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
  if (delivery_ == event_delivery::scheduled) {
    auto receiver = std::move(letter->sender);
    letter = caf::mailbox_element_ptr{new holding_letter{std::move(receiver), std::move(letter)}};
  }
  inline_unit unit{actor->home_system};
  actor->enqueue(std::move(letter), delivery_ == event_delivery::scheduled ? nullptr : &unit);
  unit.run();
  lock.lock();
  if (--posting_ == 0)
    quiet_.notify_all();
}

} // namespace towpath
