#include <support/ask.hpp>
#include <support/kv_data.hpp>
#include <support/peer_process.hpp>
#include <support/temporary_folder.hpp>

#include <towpath/actors/credit_pool.hpp>
#include <towpath/client/kv_actors.hpp>
#include <towpath/client/remote_node.hpp>
#include <towpath/testing/random_checkpoint.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/scoped_actor.hpp>

#include <numeric>

namespace towpath::test {
namespace {

/// A system as a user would start it. Each test also shows that it can end.
struct users_system {
  local_node listen(const std::string& join = {}, const expert_settings& experts = {}) {
    return must(local_node::listen(system, {.listen = "127.0.0.1:0",
                                            .memory = 1 << 20,
                                            .credentials = test_credentials(),
                                            .experts = experts,
                                            .cluster = {join}}));
  }

  result<kv_outcome> call(const kv_client_actor& client, kv_verb verb, const kv_data& data) {
    return ask<msg::kv_reply>(self, client, msg::kv_request{{verb, keys, data.tensors()}}).outcome;
  }

  caf::actor_system_config config;
  caf::actor_system system{config};
  caf::scoped_actor self{system};
  kv_cache_options options{.credentials = test_credentials()};
  kv_model model = small_model();
  kv_keys keys = must(kv_keys::from_tokens(model, prompt(1, 2)));
  kv_data source{model, 8, 1};
  kv_data loaded{model, 8};
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(actors_test, users_system)

BOOST_AUTO_TEST_CASE(local_nodes_form_a_cluster_that_clients_reach_by_handle_or_address) {
  const auto first = listen();
  const auto second = listen(first.address());
  BOOST_TEST(must(call(must(first.spawn_kv_client(model)), kv_verb::store, source)).blocks == 2U);
  for (const auto& client : {must(spawn_kv_client(second, model)),
                             must(spawn_kv_client(system, second.address(), model, options))}) {
    const kv_data fresh{model, 8};
    BOOST_TEST(must(call(client, kv_verb::load, fresh)).blocks == 2U);
    BOOST_TEST(fresh.equals(source, 8));
  }
}

BOOST_AUTO_TEST_CASE(a_node_listens_only_when_it_is_asked_to_or_has_to) {
  BOOST_TEST(must(local_node::spawn(system, {.memory = 4096})).address().empty());
  const auto first = listen();
  const auto joined = must(local_node::spawn(system, {.listen = "127.0.0.1:0",
                                                      .memory = 4096,
                                                      .credentials = test_credentials(),
                                                      .cluster = {first.address()}}));
  BOOST_TEST(joined.address().starts_with("127.0.0.1:"));
  BOOST_TEST(
      !local_node::listen(system, {.listen = first.address(), .credentials = test_credentials()}));
}

BOOST_AUTO_TEST_CASE(a_client_goes_on_at_the_next_address_and_names_those_that_fail) {
  std::optional first{listen()};
  std::optional second{listen()};
  const auto addresses = first->address() + ',' + second->address();
  const auto client = must(spawn_kv_client(system, addresses, model, options));
  must(call(client, kv_verb::store, source));
  const auto stop = [this](std::optional<local_node>& node) {
    const auto supervisor = node->supervisor();
    node.reset();
    self->wait_for(supervisor);
  };
  stop(first);
  BOOST_TEST(must(call(client, kv_verb::store, source)).blocks == 2U);
  stop(second);
  BOOST_TEST(fails(call(client, kv_verb::load, loaded), errc::peer_lost, addresses.substr(0, 12)));
  BOOST_TEST(fails(spawn_kv_client(system, "no port", model), errc::invalid_argument, "HOST:PORT"));
}

BOOST_AUTO_TEST_CASE(every_verb_with_no_tensors_gets_a_reply_from_a_client_with_no_layer_for_it) {
  model.layers = {{4, 256, 0, layer_kind::state_space}};
  const auto node = must(local_node::spawn(system, {.memory = 1 << 20}));
  const auto client = must(spawn_kv_client(node, model));
  const auto outcome_of = [&](kv_verb verb) {
    return ask<msg::kv_reply>(self, client, msg::kv_request{{.verb = verb}}).outcome;
  };
  BOOST_TEST(fails(outcome_of(kv_verb::copy), errc::invalid_argument, "has no layer"));
  for (int verb = 0; verb <= static_cast<int>(kv_verb::find_holders); ++verb) {
    const auto outcome = outcome_of(static_cast<kv_verb>(verb));
    BOOST_TEST((outcome || outcome.error().code == errc::invalid_argument), "verb " << verb);
  }
}

BOOST_AUTO_TEST_CASE(a_client_ends_with_its_local_node) {
  kv_client_actor client;
  {
    const auto node = must(local_node::spawn(system, {.memory = 1 << 20}));
    client = must(spawn_kv_client(node, model));
    must(call(client, kv_verb::pin, source));
  }
  self->wait_for(client);
}

BOOST_AUTO_TEST_CASE(workers_form_a_group_and_move_blocks_layer_by_layer) {
  const auto node = listen();
  const kv_model latent{"org/name", "main", dtype::f32, 4, {{1, 8, 0}, {1, 8, 0}}};
  const auto two = must(kv_keys::from_tokens(latent, prompt(1, 2)));
  constexpr std::size_t page = 4 * 8;
  std::array<std::vector<float>, 2> layers;
  kv_pool pool{.layout = paged_layout::page_token_latent, .blocks = 4};
  for (auto& layer : layers) {
    layer.resize(4 * page);
    std::iota(layer.begin(), layer.begin() + 2 * page, static_cast<float>(pool.tensors.size()));
    pool.tensors.push_back(tensor_view::contiguous(layer.data(), dtype::f32, {4, 4, 8}));
  }
  options.rank = {0, 2};
  const auto first = must(spawn_kv_worker(system, node.address(), latent, {pool}, options));
  const auto second = must(spawn_kv_worker(node, latent, {pool}, {.rank = {1, 2}}));
  for (const auto& worker : {first, second})
    BOOST_TEST(must(ask<msg::kv_reply>(self, worker, msg::kv_await_group{}).outcome).blocks == 2U);

  const auto transfer = [&](const kv_transfer_order& order) {
    return ask<msg::kv_reply>(self, first, msg::kv_transfer_request{order}).outcome;
  };
  BOOST_TEST(must(transfer({"device", "", two, {0, 1}})).blocks == 2U);
  auto load =
      self->request(second, 60s, msg::kv_transfer_request{{"", "device", two, {}, {2, 3}}, 7});
  ask<msg::kv_layer_reached>(self, second, msg::kv_await_layer{7, 0});
  BOOST_TEST(
      std::equal(layers[0].begin(), layers[0].begin() + 2 * page, layers[0].begin() + 2 * page));
  load.receive([](const msg::kv_reply& got) { BOOST_TEST(must(got.outcome).blocks == 2U); },
               [](const caf::error&) { BOOST_FAIL("the load got no reply"); });
  BOOST_TEST(layers[1].back() == layers[1][2 * page - 1]);
  BOOST_TEST(fails(transfer({"device", "", two, {0, 9}}), errc::invalid_argument));
}

BOOST_AUTO_TEST_CASE(a_remote_node_reports_purges_and_changes_experts) {
  const temporary_folder folder;
  must(detail::experts::save_checkpoint(detail::experts::random_checkpoint({}), folder.path()));
  const auto node = listen({}, {.checkpoint = folder.path()});
  const auto remote = must(spawn_remote_node(system, node.address(), test_credentials()));
  const auto client = must(spawn_kv_client(node, model));
  must(call(client, kv_verb::store, source));

  const auto json =
      must(ask<msg::node_status_reply>(self, remote, msg::node_status_request{}).json);
  BOOST_TEST(json.find("\"stored_blocks\":2") != std::string::npos);
  const auto purge = [&](const std::string& name) {
    return ask<msg::purge_reply>(self, remote, msg::purge_request{{name}}).counts;
  };
  BOOST_TEST(fails(purge(""), errc::invalid_argument, "empty"));
  BOOST_TEST(must(purge(model.name)).at(0).blocks == 2U);
  BOOST_TEST(must(call(client, kv_verb::lookup, loaded)).blocks == 0U);
  using changed = msg::change_experts_reply;
  BOOST_TEST(must(ask<changed>(self, remote, msg::unload_experts_request{{"", "0-2"}}).count) ==
             3U);
  BOOST_TEST(must(ask<changed>(self, remote, msg::load_experts_request{}).count) == 3U);

  const auto nobody =
      must(spawn_remote_node(system, folder.path() + "/nobody", test_credentials()));
  BOOST_TEST(fails(ask<msg::node_status_reply>(self, nobody, msg::node_status_request{}).json,
                   errc::unreachable, "/nobody"));
}

BOOST_AUTO_TEST_CASE(a_remote_pool_lends_in_order_and_takes_back_what_a_holder_leaves) {
  const auto node = listen();
  node.share_credit_pool("slots",
                         must(spawn_credit_pool(system, {.capacity = 1, .lease_timeout = 1h})));
  const auto pool =
      must(spawn_remote_credit_pool(system, node.address(), "slots", test_credentials()));
  const auto acquire = [&pool](caf::scoped_actor& holder, duration timeout) {
    return ask<msg::acquired>(holder, pool, msg::acquire_credit{.timeout = timeout}).outcome;
  };
  {
    caf::scoped_actor holder{system};
    must(acquire(holder, 30s));
    BOOST_TEST(fails(acquire(self, 50ms), errc::timeout, "1 of the pool's 1"));
    auto waiting = self->request(pool, 60s, msg::acquire_credit{.tag = 5});
    self->send(pool, msg::cancel_acquire{5});
    waiting.receive(
        [](const msg::acquired& got) { BOOST_TEST(fails(got.outcome, errc::cancelled)); },
        [](const caf::error&) { BOOST_FAIL("the request got no reply"); });
  }
  const msg::release_credit release{must(acquire(self, 30s)).lease};
  BOOST_TEST(ask<credit_pool_stats>(self, pool, msg::get_credit_stats{}).used == 1U);
  must(ask<msg::released>(self, pool, release).outcome);
  BOOST_TEST(fails(ask<msg::released>(self, pool, release).outcome, errc::stale_handle));

  const auto other =
      must(spawn_remote_credit_pool(system, node.address(), "x", test_credentials()));
  BOOST_TEST(fails(ask<msg::acquired>(self, other, msg::acquire_credit{}).outcome, errc::not_found,
                   "\"x\""));
}

BOOST_AUTO_TEST_CASE(
    the_credit_of_another_process_is_quarantined_while_it_hangs_and_returns_when_it_dies) {
  const auto node = listen();
  const auto pool = must(spawn_credit_pool(system, {.capacity = 1, .lease_timeout = 100ms}));
  node.share_credit_pool("slots", pool);
  const auto stats = [&] { return ask<credit_pool_stats>(self, pool, msg::get_credit_stats{}); };
  peer_process peer{0, "credit_peer"};
  peer.tell(node.address());
  BOOST_REQUIRE_EQUAL(peer.hear(), "held");
  peer.freeze();
  BOOST_TEST(eventually([&] { return stats().quarantined == 1; }));
  peer.kill();
  BOOST_TEST(eventually([&] { return stats().used == 0; }));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
