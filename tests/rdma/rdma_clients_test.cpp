// Nodes, KV clients, routers and relays over RDMA, on Soft-RoCE and on the stand-in.

#include <rdma/cards.hpp>
#include <support/expert_cluster.hpp>
#include <support/peer_process.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/client/experts.hpp>
#include <towpath/client/kv_worker.hpp>

namespace towpath::test {
namespace {

using verbs::link_state;

constexpr std::int64_t pages = 20;

/// Makes a client that does without shared memory, which in one process would always win.
template <class Connect>
auto without_shm(const Connect& connect) {
  must(backends().set_enabled("transport", "shm", false));
  auto client = connect();
  must(backends().set_enabled("transport", "shm", true));
  return must(std::move(client));
}

/// A node with blocks of 2 MiB, and an engine with a pool to store from and one to load into.
struct engine_and_node {
  engine_and_node(const rdma_settings& of_node, const rdma_settings& of_engine,
                  const std::string& require)
      : node(must(server::start({.listen = "127.0.0.1:0",
                                 .memory = 48 << 20,
                                 .credentials = test_credentials(),
                                 .rdma = of_node},
                                server::reach::control_port))),
        worker(must(kv_worker::start(without_shm([&] {
                                       return kv_cache::connect(node->address(), model,
                                                                {.credentials = test_credentials(),
                                                                 .require = require,
                                                                 .connect_timeout = 60s,
                                                                 .rdma = of_engine});
                                     }),
                                     {pool_of("source", source), pool_of("loaded", loaded)}))) {}

  static kv_pool pool_of(const std::string& name, numbers& memory) {
    return {
        name,
        {tensor_view::contiguous(memory.values.data(), dtype::bf16, {pages, 32, 2, 16, 8, 128})},
        paged_layout::fully_contiguous,
        pages};
  }

  kv_transfer_order order_for(std::size_t blocks) {
    std::vector<token_id> tokens(blocks * 16);
    std::vector<std::int64_t> ids(blocks);
    std::iota(ids.begin(), ids.end(), 0);
    return {.keys = must(worker.cache().keys(tokens)), .to_blocks = ids, .timeout = 2min};
  }

  std::size_t store(std::size_t blocks) {
    auto order = order_for(blocks);
    order.from = "source";
    std::swap(order.from_blocks, order.to_blocks);
    return must(worker.transfer(order).wait());
  }

  bool loads(std::size_t blocks, bool by_layer = false) {
    const auto count = static_cast<std::ptrdiff_t>(blocks * 2 * one_mib / 4);
    std::fill_n(loaded.values.begin(), count, 0);
    auto order = order_for(blocks);
    order.to = "loaded";
    order.by_layer = by_layer;
    const auto found = worker.transfer(order).wait();
    return found && *found == blocks &&
           std::equal(loaded.values.begin(), loaded.values.begin() + count, source.values.begin());
  }

  kv_model model{"test/rdma", "r1", dtype::bf16, 16, {32, {8, 128, 128}}};
  numbers source{pages * 2 * one_mib, 1};
  numbers loaded{pages * 2 * one_mib};
  std::unique_ptr<server> node;
  kv_worker worker;
};

void install_two_cards() {
  stand_in().install({roce_card("node", 0, 1), roce_card("client", 0, 2)});
}

#define TOWPATH_ON_THE_STAND_IN *boost::unit_test::precondition(is_on_stand_in<true>)

} // namespace

BOOST_AUTO_TEST_SUITE(rdma_clients_test)

BOOST_AUTO_TEST_CASE(after_warm_up_no_load_registers_memory_whatever_its_size) {
  engine_and_node both{{"rxe0"}, {"rxe1"}, "rdma"};
  registration_counter registrations{"rxe0,rxe1"};
  registrations.count();
  BOOST_REQUIRE(both.store(1) == 1);
  // This shows that the counter sees them.
  BOOST_TEST(registrations.count() != 0);
  BOOST_REQUIRE(both.store(pages) == pages);
  for (const std::size_t blocks : {1, 3, 20})
    for (const bool by_layer : {false, true})
      BOOST_TEST(both.loads(blocks, by_layer));
  BOOST_TEST(registrations.count() == 0);
}

BOOST_AUTO_TEST_CASE(a_get_from_a_frozen_sender_ends_by_its_deadline,
                     *boost::unit_test::precondition(is_on_stand_in<false>)) {
  // The tensor is larger than all that is read at once, so that some reads follow the frames below.
  constexpr auto size = 48 * one_mib;
  constexpr auto timeout = 5s;
  const peer_process sender{size};
  const auto receiver = two_stages::stage(false);
  const auto metadata = sender.put();
  numbers got{size};
  numbers unused{size};
  std::vector<relay_operation> others;
  const auto deadline = steady_clock::now() + timeout;
  auto get = receiver->get_async(metadata, {got.view()}, {.timeout = timeout});
  BOOST_REQUIRE(eventually([&] { return std::atomic_ref{got.values[0]} != 0; }));
  sender.freeze();
  // These are more requests than its card takes without it.
  while (others.size() < 40) {
    others.push_back(receiver->get_async(metadata, {unused.view()}, {.timeout = 1s}));
    std::this_thread::sleep_for(2ms);
  }
  // The limit is only against hanging, which is what a read behind those requests would do.
  BOOST_REQUIRE(get.wait_for(relay_step::ended, timeout + 20s));
  BOOST_TEST_MESSAGE("it ended " << (steady_clock::now() - deadline) / 1ms
                                 << " ms after its deadline");
  BOOST_TEST(fails(get.wait_for_completion(), errc::timeout));
}

BOOST_AUTO_TEST_CASE(a_kv_client_falls_back_to_tcp_and_returns_to_rdma, TOWPATH_ON_THE_STAND_IN) {
  install_two_cards();
  engine_and_node both{
      {.device = "node", .traffic_class = 104}, {.device = "client", .traffic_class = 106}, ""};
  const auto loads_over_rdma = [&] {
    const auto before = stand_in().report("client").bytes;
    BOOST_REQUIRE(both.loads(1));
    return stand_in().report("client").bytes > before;
  };
  BOOST_REQUIRE(both.store(1) == 1);
  BOOST_TEST(loads_over_rdma());
  BOOST_TEST(stand_in().report("node").path.grh.traffic_class == 104);
  BOOST_TEST(stand_in().report("client").path.grh.traffic_class == 106);
  stand_in().set_link("client", link_state::down);
  BOOST_REQUIRE(eventually([&] { return both.loads(1); }));
  BOOST_TEST(!loads_over_rdma());
  BOOST_TEST(warning_about("slower_transport", both.node->address()).find("over tcp until") !=
             std::string::npos);
  stand_in().set_link("client", link_state::up);
  BOOST_TEST(eventually(loads_over_rdma));
}

BOOST_AUTO_TEST_CASE(a_router_falls_back_to_tcp_and_returns_to_rdma_with_no_failed_call,
                     TOWPATH_ON_THE_STAND_IN) {
  install_two_cards();
  const expert_cluster cluster;
  const auto host = cluster.start();
  auto router = without_shm([&] {
    return experts::connect(
        {{host->address()}},
        {.credentials = test_credentials(), .rdma = {.device = "client", .service_level = 5}});
  });
  std::uint64_t seed = 0;
  const auto forward = [&] {
    const detail::experts::random_batch batch{cluster.model.identity, 5, 3, dtype::f32, ++seed};
    const auto& call = batch.views;
    const auto done = router.forward(call.layer, call.x, call.expert_ids, call.weights, call.out);
    return done ? cluster.check_bits(batch) : done;
  };
  must(forward());
  BOOST_TEST(router.hosts().at(0).transport == "rdma");
  BOOST_TEST(stand_in().report("client").path.sl == 5);
  stand_in().set_link("client", link_state::down);
  BOOST_REQUIRE(eventually([&] { return bool{forward()}; }));
  BOOST_TEST(router.hosts().at(0).transport == "tcp");
  stand_in().set_link("client", link_state::up);
  for (const auto limit = steady_clock::now() + 20s;
       router.hosts().at(0).transport != "rdma" && steady_clock::now() < limit;)
    must(forward());
  must(forward());
  BOOST_TEST(router.hosts().at(0).transport == "rdma");
}

BOOST_AUTO_TEST_CASE(a_relay_falls_back_to_tcp_and_returns_to_rdma_with_no_failed_get,
                     TOWPATH_ON_THE_STAND_IN) {
  stand_in().install({roce_card("rxe0", 0, 1), roce_card("rxe1", 0, 2)});
  const two_stages stages;
  const auto gets_over_rdma = [&] {
    const auto before = stand_in().report("rxe1").bytes;
    BOOST_REQUIRE(stages.hands_over(one_mib));
    return stand_in().report("rxe1").bytes >= before + one_mib;
  };
  BOOST_TEST(gets_over_rdma());
  // The second time, it falls back to the channel that it has kept.
  for (const bool returns : {true, false}) {
    stand_in().set_link("rxe1", link_state::down);
    BOOST_TEST(!gets_over_rdma());
    stand_in().set_link("rxe1", link_state::up);
    BOOST_TEST((!returns || eventually(gets_over_rdma)));
  }
}

BOOST_AUTO_TEST_CASE(a_relay_takes_the_same_settings_and_its_older_ones_win,
                     TOWPATH_ON_THE_STAND_IN) {
  stand_in().install({roce_card("rxe0", 0, 1), roce_card("rxe1", 0, 2), roce_card("other", 0, 3)});
  two_stages stages;
  stages.receiver = two_stages::stage(false, {.rdma = {.device = "other", .traffic_class = 42}});
  BOOST_TEST(stages.hands_over(one_mib));
  BOOST_TEST(stand_in().report("rxe1").path.grh.traffic_class == 42);
  BOOST_TEST(fails(create_relay("rdma", {.rdma = {.service_level = 16}}), errc::invalid_argument,
                   "rdma_service_level is 16; it must be from 0 to 15"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
