#include <support/ask.hpp>
#include <support/kv_data.hpp>

#include <towpath/control/control_endpoint.hpp>
#include <towpath/control/control_system.hpp>
#include <towpath/node/local_node.hpp>
#include <towpath/node/node_actors.hpp>
#include <towpath/transports/net/address.hpp>

#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <future>

namespace towpath::test {
namespace {

struct own_system {
  std::shared_ptr<node_actors> spawn() {
    return must(spawn_node_actors(control->get(), config, "here", node_environment::real(),
                                  [this](const error& cause) { failure.set_value(cause); }));
  }

  node_config config{.memory = 1 << 20};
  std::promise<error> failure;
  std::shared_ptr<control_system> control = control_system::shared();
  caf::scoped_actor self{control->get()};
};

} // namespace

BOOST_AUTO_TEST_SUITE(node_test)

BOOST_AUTO_TEST_CASE(addresses_are_host_and_port) {
  BOOST_CHECK_EQUAL(must(parse_address("[::1]:80")).host, "::1");
  BOOST_CHECK_EQUAL(must(parse_address("[::1]:80")).to_string(), "[::1]:80");
  BOOST_CHECK_EQUAL(must(parse_address("node-1.local:65535")).port, 65535);
  for (const auto* text :
       {"", "7411", "host", ":7411", "host:", "host:65536", "host:-1", "::1:80", "http://host:80"})
    BOOST_CHECK(fails(parse_address(text), errc::invalid_argument, "HOST:PORT"));
}

BOOST_FIXTURE_TEST_CASE(peers_can_neither_spawn_actors_nor_read_settings, own_system) {
  BOOST_CHECK(!control->get().registry().get(caf::atom("SpawnServ")));
  BOOST_CHECK(!control->get().registry().get(caf::atom("ConfigServ")));
}

BOOST_FIXTURE_TEST_CASE(the_gateway_is_restarted_and_a_failed_leader_stops_the_node, own_system) {
  const auto node = spawn();
  const auto first = node->gateway->receiver();
  caf::anon_send_exit(first, caf::exit_reason::kill);
  BOOST_REQUIRE(eventually([&] { return node->gateway->receiver() != first; }));
  must(make_control_client({.local = std::make_shared<control_endpoint>(node->handler())})
           ->ask(control_client::local_address, control::get_status{}, 20s));
  caf::anon_send_exit(node->leader, caf::exit_reason::kill);
  BOOST_CHECK(fails(status{failure.get_future().get()}, errc::internal, "its KV leader failed"));
  BOOST_CHECK(eventually([&] { return node->memory.expired(); }));
}

BOOST_FIXTURE_TEST_CASE(an_actors_pins_return_when_it_ends, own_system) {
  const auto model = small_model();
  config.memory = model.block_bytes();
  const auto node = must(local_node::spawn(control->get(), config));
  const auto client = must(node.spawn_kv_client(model));
  const kv_data source{model, 4, 1};
  const kv_data loaded{model, 4};
  const auto call = [&](caf::scoped_actor& caller, kv_verb verb, token_id number,
                        const kv_data& data, duration timeout = 10s) {
    const auto keys = must(kv_keys::from_tokens(model, prompt(number, 1)));
    return ask<msg::kv_reply>(caller, client,
                              msg::kv_request{{verb, keys, data.tensors(), {}, timeout}})
        .outcome;
  };
  must(call(self, kv_verb::store, 1, source));
  BOOST_CHECK(must(call(self, kv_verb::load, 1, loaded)).blocks == 1 && loaded.equals(source, 4));
  {
    caf::scoped_actor holder{control->get()};
    must(call(holder, kv_verb::pin, 1, source));
    BOOST_CHECK(fails(call(self, kv_verb::store, 2, source, 50ms), errc::timeout));
  }
  BOOST_CHECK_EQUAL(must(call(self, kv_verb::store, 2, source)).blocks, 1U);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
