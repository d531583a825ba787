#include <towpath/kv/tiers/storage_tier.hpp>

#include <towpath/actors/actor_mailbox.hpp>
#include <towpath/actors/service_actor.hpp>

#include <map>

namespace towpath::kv {
namespace {

struct order_ended {
  std::uint64_t number = 0;
  storage_report report;
};

} // namespace
} // namespace towpath::kv

TOWPATH_LOCAL_MESSAGE(kv::order_ended)

namespace towpath::kv {
namespace {

using storage_interface = storage_actor::extend<msg::event<order_ended>>;

class storage_tier final : public service_actor<storage_interface> {
public:
  storage_tier(caf::actor_config& config, std::shared_ptr<medium> store,
               std::shared_ptr<arena> memory, std::shared_ptr<executor> work,
               event_delivery delivery)
      : service_actor(config, "storage tier"), store_(std::move(store)), memory_(std::move(memory)),
        work_(std::move(work)), mailbox_(std::make_shared<actor_mailbox>(delivery)) {}

  behavior_type make_behavior() override {
    mailbox_->open(this);
    set_exit_handler([this](const caf::exit_msg& exit) { on_exit_message(exit); });
    return {
        [this](storage_order& order) { return start(std::move(order)); },
        [this](order_ended& ended) {
          replies_.extract(ended.number).mapped().deliver(std::move(ended.report));
        },
    };
  }

  /// Lets go of the medium now, although handles to this actor may live on.
  void on_exit() override {
    store_->interrupt();
    work_ = nullptr;
    store_ = nullptr;
    memory_ = nullptr;
    replies_.clear();
  }

private:
  using promise = caf::typed_response_promise<storage_report>;

  void on_exit_message(const caf::exit_msg& exit) {
    if (!exit.reason)
      return;
    if (dynamic_cast<inline_unit*>(context()) == nullptr)
      return quit(exit.reason);
    // Ending joins the threads that work for it, and this may be one of them.
    clock().schedule_message(now(), ctrl(),
                             caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, exit));
  }

  promise start(storage_order order) {
    store_->erase(order.erase);
    const auto number = ++last_number_;
    work_->post(
        [store = store_, memory = memory_, order = std::move(order), number, mailbox = mailbox_] {
          mailbox->post(order_ended{number, carry_out(*store, order, *memory)});
        });
    return replies_[number] = make_response_promise<promise>();
  }

  std::shared_ptr<medium> store_;
  std::shared_ptr<arena> memory_;
  std::shared_ptr<executor> work_;
  std::shared_ptr<actor_mailbox> mailbox_;
  std::map<std::uint64_t, promise> replies_;
  std::uint64_t last_number_ = 0;
};

} // namespace

storage_actor spawn_storage_tier(caf::actor_system& system, std::shared_ptr<medium> store,
                                 std::shared_ptr<arena> memory, std::shared_ptr<executor> work,
                                 event_delivery delivery) {
  return system.spawn<storage_tier>(std::move(store), std::move(memory), std::move(work), delivery);
}

} // namespace towpath::kv
