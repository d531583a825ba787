// The router's actor, in a system with no modules, against real nodes.

#include <support/expert_cluster.hpp>

#include <towpath/node/expert_router.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

namespace towpath::test {
namespace {

using detail::experts::random_batch;

/// Destroying it waits for all actors, so a router that fails to end hangs its test.
struct user_system : expert_cluster {
  expert_router_actor spawn(const std::vector<expert_host>& hosts) {
    return must(spawn_expert_router(system, hosts, options()));
  }

  std::shared_ptr<random_batch> batch(std::uint64_t seed) const {
    return std::make_shared<random_batch>(model.identity, 5, 3, dtype::f32, seed);
  }

  static msg::expert_request request_for(const std::shared_ptr<random_batch>& work,
                                         duration timeout = 60s, std::uint64_t tag = 0) {
    const auto& call = work->views;
    return {call.layer, call.x, call.expert_ids, call.weights, call.out, timeout, tag, work};
  }

  /// Sends `request`, and returns a function that waits for the reply.
  template <class Reply, class Handle, class Request>
  std::function<Reply()> ask(const Handle& actor, Request request) {
    return [this, pending = self->request(actor, 60s, std::move(request))]() mutable {
      Reply answer;
      pending.receive([&answer](const Reply& reply) { answer = reply; },
                      [this](const caf::error& failure) { BOOST_ERROR(system.render(failure)); });
      return answer;
    };
  }

  std::function<status()> submit(const expert_router_actor& router, msg::expert_request request) {
    return [reply = ask<msg::expert_reply>(router, std::move(request))] { return reply().outcome; };
  }

  status forward(const expert_router_actor& router, std::uint64_t seed) {
    const auto work = batch(seed);
    const auto done = submit(router, request_for(work))();
    return done ? check_bits(*work) : done;
  }

  msg::experts_described describe(const expert_router_actor& router) {
    return ask<msg::experts_described>(router, msg::describe_experts{})();
  }

  /// For an actor that this one monitors.
  bool has_ended() {
    bool ended = false;
    self->receive([&ended](const caf::down_msg&) { ended = true; }, caf::after(20s) >> [] {});
    return ended;
  }

  caf::actor_system_config config;
  caf::actor_system system{config};
  caf::scoped_actor self{system};
  closed_port down;
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(expert_actor_test, user_system)

BOOST_AUTO_TEST_CASE(a_request_sent_at_once_waits_for_the_hosts_and_has_the_local_bits) {
  const auto low = start({.selection = {.ids = "0-2"}});
  const auto high = start({.selection = {.ids = "3-5"}});
  const auto router = spawn({{low->address()}, {high->address()}});
  must(forward(router, 1));
  const auto described = describe(router);
  BOOST_TEST(must(described.model).hidden_size == small.hidden);
  BOOST_TEST(described.counters.calls == 1);
  BOOST_TEST_REQUIRE(described.hosts.size() == 2);
  BOOST_TEST(described.hosts[1].transport == transport());
}

BOOST_AUTO_TEST_CASE(a_request_waits_for_a_host_that_starts_later) {
  const auto address = start()->address();
  const auto router = spawn({{address}});
  BOOST_TEST(fails(describe(router).model, errc::unreachable, address));
  const auto work = batch(1);
  const auto outcome = submit(router, request_for(work));
  const auto host = start({}, address);
  must(outcome());
  must(check_bits(*work));
}

BOOST_AUTO_TEST_CASE(a_lost_host_fails_no_request_until_an_expert_has_none) {
  auto first = start();
  auto second = start();
  const auto router = spawn({{first->address()}, {second->address()}});
  must(describe(router).model);
  std::vector<std::pair<std::shared_ptr<random_batch>, std::function<status()>>> under_way;
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    const auto work = batch(seed);
    under_way.emplace_back(work, submit(router, request_for(work)));
    if (seed == 150)
      first = nullptr;
  }
  for (const auto& [work, outcome] : under_way) {
    must(outcome());
    must(check_bits(*work));
  }
  second = nullptr;
  BOOST_TEST(fails(forward(router, 1), errc::unreachable, "no host can serve expert"));
}

BOOST_AUTO_TEST_CASE(a_request_ends_at_its_deadline_and_says_what_it_waited_for) {
  const auto router = spawn({{down.address}});
  BOOST_TEST(!describe(router).model);
  const auto began = steady_clock::now();
  BOOST_TEST(fails(submit(router, request_for(batch(1), 100ms))(), errc::timeout, down.address));
  BOOST_CHECK(steady_clock::now() - began >= 100ms);
}

BOOST_AUTO_TEST_CASE(cancel_ends_only_the_senders_requests_with_that_tag) {
  const auto router = spawn({{down.address}});
  const auto kept = submit(router, request_for(batch(1), 500ms, 1));
  const auto cancelled = submit(router, request_for(batch(2), 60s, 2));
  caf::anon_send(router, msg::expert_cancel{1});
  self->send(router, msg::expert_cancel{2});
  BOOST_TEST(fails(cancelled(), errc::cancelled));
  BOOST_TEST(fails(kept(), errc::timeout));
}

BOOST_AUTO_TEST_CASE(the_requests_of_an_actor_that_ends_let_go_of_their_tensors) {
  const auto router = spawn({{down.address}});
  const auto work = batch(1);
  {
    const caf::scoped_actor brief{system};
    brief->send(router, request_for(work, 1h));
    BOOST_TEST(describe(router).counters.calls == 1);
    BOOST_TEST(work.use_count() > 1);
  }
  BOOST_CHECK(eventually([&work] { return work.use_count() == 1; }));
}

BOOST_AUTO_TEST_CASE(what_cannot_work_is_refused_by_name) {
  BOOST_TEST(fails(spawn_expert_router(system, {}), errc::invalid_argument, "empty"));
  BOOST_TEST(
      fails(spawn_expert_router(system, {{"nowhere"}}), errc::invalid_argument, "HOST:PORT"));
  const auto host = start();
  const auto router = spawn({{host->address()}});
  auto request = request_for(batch(1));
  request.layer = 2;
  BOOST_TEST(fails(submit(router, request)(), errc::invalid_argument, "layer 2 has no experts"));
  request.x.device.kind = device_kind::cuda;
  BOOST_TEST(fails(submit(router, request)(), errc::not_implemented, "GPU"));
  must(forward(router, 2));
}

BOOST_AUTO_TEST_CASE(an_exit_message_ends_it_and_answers_its_requests) {
  for (const auto reason : {caf::exit_reason::user_shutdown, caf::exit_reason::kill}) {
    const auto router = spawn({{down.address}});
    self->monitor(router);
    const auto outcome = submit(router, request_for(batch(1)));
    BOOST_TEST(describe(router).counters.calls == 1);
    self->send_exit(router, reason);
    BOOST_TEST(fails(outcome(), errc::cancelled, "has stopped"));
    BOOST_TEST(has_ended());
  }
}

BOOST_AUTO_TEST_CASE(it_ends_with_its_last_handle_once_idle_although_it_redials_a_host) {
  const auto host = start();
  auto router = spawn({{host->address()}, {down.address}});
  self->monitor(router);
  const auto work = batch(1);
  const auto outcome = submit(router, request_for(work));
  router = nullptr;
  must(outcome());
  must(check_bits(*work));
  BOOST_TEST(has_ended());
}

BOOST_AUTO_TEST_CASE(it_uses_a_local_node_whose_host_takes_messages_and_ends_with_it) {
  std::optional node = must(local_node::spawn(
      system, {.memory = 1 << 20, .experts = {.checkpoint = folder.path(), .name = "m"}}));
  const auto router = must(spawn_expert_router(*node));
  must(forward(router, 1));
  BOOST_TEST(describe(router).hosts.at(0).address == "embedded");
  BOOST_TEST(ask<expert_stats>(node->experts(), msg::get_expert_stats{})().counters.rows == 15);
  const auto unload = ask<msg::experts_changed>(node->experts(), msg::change_experts{false});
  BOOST_TEST(must(unload().count) == 12);
  BOOST_TEST(fails(forward(router, 2), errc::unreachable, "no host can serve expert"));
  self->monitor(router);
  node.reset();
  BOOST_TEST(has_ended());
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
