// Tests one's own actor against the real node, under many interleavings and injected faults.

#define BOOST_TEST_DYN_LINK
#define BOOST_TEST_MODULE deterministic_test
#include <boost/test/unit_test.hpp>

#include <towpath/simulator/seeds.hpp>
#include <towpath/simulator/simulated_node.hpp>

#include <caf/event_based_actor.hpp>

namespace {

using namespace std::chrono_literals;
using towpath::simulator::simulation;

/// The actor under test. It takes space for a prompt, retrying after errors, and keeps it.
void reserver(caf::event_based_actor* self, const towpath::kv_client_actor& cache,
              const towpath::kv_keys& keys) {
  self->become([](caf::ok_atom) {});
  self->request(cache, caf::infinite, towpath::msg::kv_request{{towpath::kv_verb::allocate, keys}})
      .then([=](const towpath::msg::kv_reply& reply) {
        if (!reply.outcome)
          reserver(self, cache, keys);
      });
}

towpath::status reserve_and_die(simulation& run) {
  run.draw_faults();
  auto node = *towpath::simulator::simulated_node::spawn(run, {.memory = 4096});
  const towpath::kv_model model{"org/name", "main", towpath::dtype::u8, 1, {{1, 64, 64}}};
  const auto client = *node.connect(model);
  const auto keys = *towpath::kv_keys::from_tokens(model, std::vector<towpath::token_id>{1, 2});
  const auto actor = run.system().spawn(reserver, client.actor, keys);
  run.assign(actor, client.process);
  run.add_check("it takes one lease at most", [node]() -> towpath::status {
    if (node.leases() > 1)
      return towpath::error{towpath::errc::internal, "a retry took a second one"};
    return {};
  });

  if (auto reserved = run.run_until([&] { return node.leases() == 1; }, 10s); !reserved)
    return reserved;
  run.kill(client.process);
  return run.run_until([&] { return node.leases() == 0; }, 1s);
}

} // namespace

BOOST_AUTO_TEST_CASE(space_returns_when_its_holder_is_killed) {
  const auto outcome = towpath::simulator::for_each_seed(100, reserve_and_die);
  BOOST_CHECK_MESSAGE(outcome, outcome.error().message);
}
