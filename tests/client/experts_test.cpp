// The router against real nodes in this process, once for each transport.

#include <support/expert_cluster.hpp>

#include <towpath/client/experts.hpp>
#include <towpath/client/node_admin.hpp>

#include <algorithm>
#include <future>

namespace towpath::test {
namespace {

struct cluster : expert_cluster {
  static experts connect(const std::vector<std::string>& addresses) {
    std::vector<expert_host> hosts(addresses.size());
    std::ranges::transform(addresses, hosts.begin(), [](auto& each) { return expert_host{each}; });
    return must(experts::connect(hosts, options()));
  }

  /// Success means that every bit equals that of a computation with no host.
  status forward(experts& router, std::uint64_t seed, std::int64_t tokens = 5,
                 std::int64_t top_k = 3) const {
    const auto type = seed % 2 == 0 ? dtype::bf16 : dtype::f32;
    const detail::experts::random_batch batch{model.identity, tokens, top_k, type, seed};
    const auto& call = batch.views;
    const auto done = router.forward(call.layer, call.x, call.expert_ids, call.weights, call.out);
    return done ? check_bits(batch) : done;
  }

  /// Runs `action` while three threads make calls, none of which may fail.
  void under_load(experts& router, const std::function<void()>& action) const {
    std::atomic<bool> stop{false};
    std::atomic<std::uint64_t> calls{0};
    std::array<std::future<status>, 3> callers;
    for (auto& each : callers)
      each = std::async(std::launch::async, [&] {
        status outcome;
        for (auto last = UINT64_MAX; outcome && calls < last;
             last = stop ? std::min(last, calls + 6) : last)
          outcome = forward(router, ++calls);
        return outcome;
      });
    const std::shared_ptr<void> stopper{nullptr, [&stop](void*) { stop = true; }};
    BOOST_CHECK(eventually([&] { return calls > 6; }));
    action();
    stop = true;
    for (auto& each : callers)
      must(each.get());
  }
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(experts_test, cluster)

BOOST_AUTO_TEST_CASE(each_host_gets_one_request_and_the_sum_has_the_local_bits) {
  const auto low = start({.selection = {.ids = "0-2"}, .threads = 1});
  const auto high = start({.selection = {.ids = "3-5"}, .threads = 3});
  auto router = connect({low->address(), high->address()});
  must(forward(router, 1, 200, 6));
  must(forward(router, 2, 0));
  must(forward(router, 3, 4, 0));
  for (const auto& host : router.hosts()) {
    BOOST_TEST(host.answered == 1);
    BOOST_TEST(host.transport == transport());
    BOOST_TEST(host.experts == 6);
  }
  BOOST_TEST(must(router.select(1, 4)) == high->address());
}

BOOST_AUTO_TEST_CASE(a_lost_host_fails_no_call_until_an_expert_has_none) {
  auto first = start();
  auto second = start();
  const auto address = first->address();
  auto router = connect({address, second->address()});
  under_load(router, [&] { first = nullptr; });
  second = nullptr;
  BOOST_TEST(fails(forward(router, 1), errc::unreachable, "no host can serve expert"));
  first = start({}, address);
  BOOST_CHECK(eventually([&] { return router.hosts()[0].problem.empty(); }));
  must(forward(router, 2));
}

BOOST_AUTO_TEST_CASE(experts_move_while_calls_run) {
  const auto from = start();
  const auto to = start({.selection = {.ids = "none"}});
  auto router = connect({from->address(), to->address()});
  under_load(router, [&] {
    for (const auto* ids : {"0", "1-3", "4,5"}) {
      const auto loaded = must(load_experts(to->address(), {.ids = ids}, test_credentials()));
      BOOST_TEST(must(unload_experts(from->address(), {.ids = ids}, test_credentials())) == loaded);
    }
  });
  BOOST_CHECK(eventually([&] { return router.hosts()[0].experts == 0; }));
  BOOST_TEST(router.hosts()[1].experts == 12);
  BOOST_TEST(fails(load_experts(to->address(), {.ids = "6"}, test_credentials()),
                   errc::invalid_argument, "from 0 to 5"));
}

BOOST_AUTO_TEST_CASE(a_replica_that_is_down_is_passed_over_and_a_new_one_gets_work) {
  const closed_port down;
  const auto first = start();
  auto router = connect({down.address, first->address()});
  must(forward(router, 1));
  BOOST_TEST(router.hosts()[0].problem.find(down.address) != std::string::npos);
  const auto later = start();
  must(router.add_host({later->address()}));
  std::uint64_t seed = 0;
  BOOST_CHECK(
      eventually([&] { return forward(router, ++seed) && router.hosts()[2].answered > 0; }));
  under_load(router, [&] {
    must(router.reconnect(later->address()));
    must(router.deregister(first->address()));
  });
  BOOST_TEST(must(router.select(0, 0)) == later->address());
  BOOST_TEST(fails(router.deregister(first->address()), errc::not_found, first->address()));
}

BOOST_AUTO_TEST_CASE(a_replica_with_other_weights_is_refused_until_a_reset) {
  const temporary_folder other;
  auto changed = small;
  changed.seed = 2;
  must(save_checkpoint(random_checkpoint(changed), other.path()));
  const auto right = start();
  const auto wrong = start({.checkpoint = other.path()});
  auto router = connect({right->address(), wrong->address()});
  BOOST_TEST(router.hosts()[1].problem.find("other weights") != std::string::npos);
  must(forward(router, 1));
  must(router.deregister(right->address()));
  BOOST_TEST(fails(forward(router, 1), errc::unreachable, "other weights"));
  must(router.reset());
  BOOST_TEST(fails(forward(router, 1), errc::internal, "other bits"));
}

BOOST_AUTO_TEST_CASE(other_numerics_are_a_last_resort_and_are_counted) {
  auto usual = start();
  const auto quantised = start({.quantize = "int8"});
  auto router = connect({usual->address(), quantised->address()});
  for (std::uint64_t seed = 0; seed < 4; ++seed)
    must(forward(router, seed));
  BOOST_TEST(router.counters().other_numerics_rows == 0);
  BOOST_TEST(router.hosts()[0].standby == "");
  BOOST_TEST(router.hosts()[1].standby.starts_with("it is a last resort for 12 of its 12 experts"));
  usual = nullptr;
  BOOST_TEST(fails(forward(router, 1), errc::internal, "other bits"));
  BOOST_TEST(router.counters().other_numerics_rows == 15);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
