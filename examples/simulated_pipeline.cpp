// Runs the two actors of pipeline.hpp, unchanged, under the simulator, with a third stage that
// sends tokens to the experts of a simulated cluster.

#define BOOST_TEST_DYN_LINK
#define BOOST_TEST_MODULE simulated_pipeline
#include <boost/test/unit_test.hpp>

#include "pipeline.hpp"

#include <towpath/core/log_level.hpp>
#include <towpath/simulator/seeds.hpp>
#include <towpath/simulator/simulated_cluster.hpp>

namespace {

using namespace std::chrono_literals;
using namespace towpath;
using namespace towpath::simulator;

/// Sends one token to two of the experts.
void run_experts(caf::event_based_actor* self, const expert_router_actor& router,
                 const pipeline::report& done) {
  struct batch {
    std::array<float, 24> token{1, 2, 3};
    std::array<std::int32_t, 2> ids{0, 5};
    std::array<float, 2> weights{0.5F, 0.5F};
  };
  const auto work = std::make_shared<batch>();
  const auto token = tensor_view::contiguous(&work->token, dtype::f32, {1, 24});
  const msg::expert_request request{
      .x = token,
      .expert_ids = tensor_view::contiguous(&work->ids, dtype::i32, {1, 2}),
      .weights = tensor_view::contiguous(&work->weights, dtype::f32, {1, 2}),
      .out = token,
      .keep_alive = work};
  self->request(router, caf::infinite, request).then([done](const msg::expert_reply& reply) {
    done(reply.outcome);
  });
}

status run_pipeline(simulation& run) {
  set_log_level(log_level::off);
  run.faults().delay = 0.3;
  const node_config host{.memory = 4096, .experts = {.checkpoint = random_checkpoint}};
  auto cluster = *simulated_cluster::spawn(run, 2, host);
  const auto first = cluster.add_process();
  const auto second = cluster.add_process();
  const auto sending = *first.spawn_relay({.credits = 1, .slot_size_mb = 1});
  const auto receiving = *second.spawn_relay({.credits = 1, .slot_size_mb = 1});
  const auto router = *second.spawn_expert_router({{cluster.address(0)}, {cluster.address(1)}});

  const auto outcomes = std::make_shared<std::vector<status>>();
  const pipeline::report record = [outcomes](const status& outcome) {
    outcomes->push_back(outcome);
  };
  const pipeline::report go_on = [=](const status& outcome) {
    record(outcome);
    second.spawn(run_experts, router, record);
  };
  const auto decoder = second.spawn(pipeline::decoder, receiving, go_on);
  first.spawn(pipeline::encoder, sending, decoder, record);

  // The encoder hangs for a while, and one of the two expert hosts dies.
  run.after(run.random_time(300ms), [&run, first] { run.freeze(first.id()); });
  run.after(2s, [&run, first] { run.thaw(first.id()); });
  run.after(run.random_time(3s), [&run, cluster] { run.kill(cluster.node(1).process()); });

  if (auto ended = run.run_until([&] { return outcomes->size() == 3; }, 1min); !ended)
    return ended;
  const auto failed = std::ranges::find_if(*outcomes, std::logical_not{});
  return failed == outcomes->end() ? status{} : *failed;
}

std::vector<std::string> trace_of(std::uint64_t seed) {
  simulation run{seed};
  BOOST_REQUIRE(run_pipeline(run));
  return run.trace();
}

} // namespace

BOOST_AUTO_TEST_CASE(the_pipeline_outlasts_a_hang_and_a_crash) {
  const auto outcome = for_each_seed(50, run_pipeline);
  BOOST_CHECK_MESSAGE(outcome, outcome.error().message);
}

BOOST_AUTO_TEST_CASE(one_seed_gives_one_trace) {
  BOOST_CHECK(trace_of(7) == trace_of(7));
  BOOST_CHECK(trace_of(7) != trace_of(8));
}
