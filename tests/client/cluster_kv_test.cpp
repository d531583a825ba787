// A cache across real nodes in this process, once for each transport.

#include <support/checks.hpp>
#include <support/kv_data.hpp>
#include <support/variant.hpp>

#include <towpath/client/kv_worker.hpp>
#include <towpath/client/node_admin.hpp>
#include <towpath/control/control_client.hpp>
#include <towpath/node/server.hpp>

#include <algorithm>
#include <future>
#include <random>

namespace towpath::test {
namespace {

constexpr std::size_t block_tokens = 4;

struct three_nodes {
  three_nodes() {
    for (auto& each : nodes)
      each = start("127.0.0.1:0");
    for (std::size_t at = 0; at < nodes.size(); ++at)
      caches.push_back(connect(nodes.at(at)->address()));
    wait_for_members(3);
  }

  std::unique_ptr<server> start(const std::string& listen) const {
    return must(server::start({.listen = listen,
                               .memory = 64 * 4096,
                               .credentials = test_credentials(),
                               .tls = variant() == "tls",
                               .cluster = {nodes[0] ? nodes[0]->address() : ""}},
                              server::reach::control_port));
  }

  static kv_cache connect(const std::string& address, kv_rank rank = {}) {
    return must(kv_cache::connect(address, small_model(),
                                  {.credentials = test_credentials(),
                                   .require = variant() == "tls" ? "tcp" : variant(),
                                   .rank = rank,
                                   .tls = variant() == "tls"}));
  }

  bool all_report(const std::string& words) const {
    const auto ports = make_control_client({test_credentials()});
    return std::ranges::all_of(nodes, [&](const auto& each) {
      return !each || eventually([&] {
        return must(ports->ask(each->address(), control::get_status{control::scope::node}, 20s))
                   .find(words) != std::string::npos;
      });
    });
  }

  void wait_for_members(int count) const {
    BOOST_REQUIRE(all_report("\"member_count\":" + std::to_string(count)));
  }

  kv_keys keys_of(std::size_t blocks, token_id number = 1) const {
    return must(caches[0].keys(prompt(number, blocks)));
  }

  /// The first prompt's leading 3, 5 and 9 blocks, each through the next node.
  void store_in_turns() {
    BOOST_TEST(must(caches[0].store(keys_of(3), source.tensors())).stored == 3);
    BOOST_TEST(must(caches[1].store(keys_of(5), source.tensors())).stored == 2);
    BOOST_TEST(must(caches[2].store(keys_of(9), source.tensors())).skipped == 5);
  }

  std::size_t verified_load(kv_cache& cache) const {
    const kv_data loaded{small_model(), 12 * block_tokens};
    const auto blocks = must(cache.load(keys_of(12), loaded.tensors()));
    BOOST_CHECK(loaded.equals(source, blocks * block_tokens));
    return blocks;
  }

  std::array<std::unique_ptr<server>, 3> nodes;
  std::vector<kv_cache> caches;
  kv_data source{small_model(), 12 * block_tokens, 1};
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(cluster_kv_test, three_nodes)

BOOST_AUTO_TEST_CASE(blocks_stored_through_any_node_are_found_through_every_node) {
  store_in_turns();
  for (auto& cache : caches) {
    const auto trips = cache.round_trips();
    BOOST_TEST(must(cache.lookup(keys_of(12))) == 9);
    BOOST_TEST(cache.round_trips() - trips <= 2);
    BOOST_TEST(verified_load(cache) == 9);
    BOOST_TEST(must(cache.contains(keys_of(10))).at(8));
    const auto holders = must(cache.holders(keys_of(12)));
    BOOST_CHECK(holders.size() == 1 && holders[0].address == nodes[0]->address() &&
                holders[0].blocks == 3);
  }
  const kv_data too_short{small_model(), 1};
  for (const token_id number : {1, 2})
    BOOST_TEST(
        fails(caches[1].load(keys_of(3, number), too_short.tensors()), errc::invalid_argument));

  const kv_data halves{small_model(), 9 * block_tokens};
  for (const kv_rank rank : {kv_rank{0, 2}, {1, 2}})
    BOOST_TEST(must(connect(nodes[1]->address(), rank).load(keys_of(9), halves.tensors(rank))) ==
               9);
  BOOST_CHECK(halves.equals(source, 9 * block_tokens));
  BOOST_TEST(must(caches[1].load(keys_of(9), halves.tensors(), duration::max())) == 9);

  BOOST_TEST(must(caches[2].remove(keys_of(4))) == 4);
  BOOST_CHECK(eventually(
      [&] { return std::ranges::count(must(caches[2].contains(keys_of(9))), true) == 5; }));
  BOOST_TEST(must(purge_node(nodes[0]->address(), {}, test_credentials())).at(0).blocks == 5);
  BOOST_CHECK(all_report("\"leases\":0"));
}

BOOST_AUTO_TEST_CASE(a_pin_holds_blocks_on_every_holder) {
  store_in_turns();
  auto pinned = must(caches[1].pin(keys_of(12)));
  BOOST_TEST(pinned.blocks() == 9);
  for (auto& cache : caches)
    must(cache.store(keys_of(64, static_cast<token_id>(2 + &cache - caches.data())),
                     kv_data{small_model(), 64 * block_tokens, 2}.tensors()));
  const kv_data loaded{small_model(), 12 * block_tokens};
  BOOST_TEST(must(caches[1].load(pinned, loaded.tensors())) == 9);
  BOOST_CHECK(loaded.equals(source, 9 * block_tokens));
  nodes[2] = nullptr;
  wait_for_members(2);
  BOOST_CHECK(eventually([&] { return must(caches[1].load(pinned, loaded.tensors())) == 5; }));
  must(pinned.release());
  BOOST_CHECK(all_report("\"leases\":0"));
}

BOOST_AUTO_TEST_CASE(a_load_from_a_lost_nodes_lease_names_the_node) {
  must(caches[2].store(keys_of(1), source.tensors()));
  auto pinned = must(caches[2].pin(keys_of(1)));
  const auto address = nodes[2]->address();
  nodes[2] = nullptr;
  BOOST_TEST(fails(caches[2].lookup(keys_of(1)), errc::peer_lost, address));
  const kv_data loaded{small_model(), block_tokens};
  BOOST_TEST(fails(caches[2].load(pinned, loaded.tensors()), errc::peer_lost, address));
}

BOOST_AUTO_TEST_CASE(a_lost_node_costs_only_its_own_blocks_and_its_clients_move_on) {
  store_in_turns();
  const auto address = nodes[2]->address();
  auto moving = connect(address + ", " + nodes[1]->address());
  nodes[2] = nullptr;
  BOOST_TEST(verified_load(caches[0]) == 5);
  BOOST_TEST(verified_load(moving) == 5);
  BOOST_TEST(fails(caches[2].lookup(keys_of(1)), errc::peer_lost, address));

  nodes[2] = start(address);
  BOOST_TEST(verified_load(caches[2]) == 5);
  token_id number = 1;
  BOOST_CHECK(eventually([&] {
    must(moving.store(keys_of(1, ++number), source.tensors()));
    return must(moving.holders(keys_of(1, number))).at(0).address == address;
  }));
}

BOOST_AUTO_TEST_CASE(a_worker_hears_of_a_layer_once_every_holder_has_sent_it) {
  store_in_turns();
  const auto model = small_model();
  const auto& shape = model.layers[0];
  std::vector<std::uint16_t> pages(9 * model.block_bytes() / 2);
  auto worker = must(kv_worker::start(
      connect(nodes[1]->address()),
      {{"device",
        {tensor_view::contiguous(pages.data(), model.type,
                                 {9, 2, 2, block_tokens, shape.kv_heads, shape.key_size})},
        paged_layout::fully_contiguous,
        9}}));
  auto load = worker.transfer(
      {.to = "device", .keys = keys_of(9), .to_blocks = {0, 1, 2, 3, 4, 5, 6, 7, 8}});
  must(load.wait_for_layer(0));
  for (std::size_t page = 0; page < 9; ++page)
    BOOST_TEST(std::count(&pages[page * pages.size() / 9], &pages[page * pages.size() / 9 + 1024],
                          0) < 100);
  BOOST_TEST(must(load.wait()) == 9);
}

BOOST_AUTO_TEST_CASE(calls_end_with_the_right_bytes_while_they_are_cancelled_and_nodes_restart) {
  auto cache = connect(nodes[1]->address() + ',' + nodes[2]->address() + ',' + nodes[0]->address());
  std::mt19937 random{1};
  std::size_t hits = 0;
  for (std::size_t round = 0; round < 6; ++round) {
    auto restart = std::async(std::launch::async, [this, &node = nodes.at(1 + round % 2)] {
      const auto address = node->address();
      node = nullptr;
      node = start(address);
    });
    for (std::size_t step = 0; step < 20 || restart.wait_for(0s) != std::future_status::ready;
         ++step) {
      static_cast<void>(caches[step % 3].store(keys_of(1 + random() % 12), source.tensors()));
      const kv_data loaded{small_model(), 12 * block_tokens};
      auto load = cache.load_async(keys_of(12), loaded.tensors(), random() % 2 == 0 ? 300us : 20s);
      auto pin = cache.pin_async(keys_of(12));
      auto flush = cache.flush_async();
      std::this_thread::sleep_for(random() % 500 * 1us);
      if (random() % 3 == 0)
        load.cancel();
      const auto blocks = load.wait();
      BOOST_REQUIRE(!blocks || loaded.equals(source, *blocks * block_tokens));
      hits += blocks ? *blocks : 0;
      if (step % 8 == 7)
        static_cast<void>(caches[0].remove(keys_of(1 + random() % 12)));
    }
    restart.get();
  }
  BOOST_TEST(hits > 0);
  BOOST_CHECK(all_report("\"leases\":0"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
