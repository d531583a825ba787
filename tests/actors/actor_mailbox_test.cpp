#include <support/checks.hpp>

#include <towpath/actors/actor_mailbox.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/event_based_actor.hpp>

#include <future>

namespace towpath::test {
namespace {

/// Keeps itself alive until its first message, and tells on which thread it then ends.
class one_shot final : public caf::event_based_actor {
public:
  one_shot(caf::actor_config& config, std::promise<std::thread::id>* ended)
      : event_based_actor(config), ended_(ended) {}

  caf::behavior make_behavior() override {
    return {[this](int) { held = nullptr; }};
  }

  void on_exit() override { ended_->set_value(std::this_thread::get_id()); }

  caf::actor held;

private:
  std::promise<std::thread::id>* ended_;
};

} // namespace

BOOST_AUTO_TEST_SUITE(actor_mailbox_test)

// An actor that ended inside a post would wait for that post when it closes its mailbox.
BOOST_AUTO_TEST_CASE(an_actor_whose_last_handle_goes_during_a_post_ends_on_another_thread) {
  constexpr std::size_t rounds = 5000;
  std::vector<std::promise<std::thread::id>> ends(rounds);
  caf::actor_system_config config;
  config.set("scheduler.policy", caf::atom("sharing"));
  caf::actor_system system{config};
  std::size_t ended_here = 0;
  for (auto& ended : ends) {
    actor_mailbox mailbox;
    {
      const auto actor = system.spawn<one_shot, caf::lazy_init>(&ended);
      caf::actor_cast<one_shot*>(actor)->held = actor;
      mailbox.open(actor);
    }
    auto thread = ended.get_future();
    mailbox.post(0);
    ended_here += thread.get() == std::this_thread::get_id() ? 1 : 0;
  }
  BOOST_TEST(ended_here == 0);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
