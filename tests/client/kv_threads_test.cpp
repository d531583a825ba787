// The threads of `kv_cache`, over real transports and the real leader. It starts no actor system,
// so that TSan can see all of it.

#include <support/kv_data.hpp>
#include <support/threaded_clients.hpp>

#include <towpath/client/kv_cache.hpp>
#include <towpath/kv/leader/leader_state.hpp>
#include <towpath/kv/tiers/memory/memory_store.hpp>

#include <future>

namespace towpath::test {
namespace {

constexpr std::uint64_t node_bytes = 256 << 10;

/// A leader and its memory, which the transport's events drive.
class plain_node final : public transport_events {
public:
  plain_node(transport& path, const std::shared_ptr<arena>& memory)
      : path_(path), memory_(memory) {}

  void on_opened(channel_id channel) override {
    leader_.on_opened(channel);
    static_cast<void>(path_.send(channel, {frame_kind::notice, 0, encode(kv::members_notice{})}));
  }

  void on_frame(channel_id channel, frame content) override {
    must(leader_.on_frame(channel, content, steady_clock::now()));
    answer();
  }

  void on_closed(channel_id channel, const error&) override {
    leader_.on_closed(channel, steady_clock::now());
    answer();
  }

private:
  void answer() {
    for (auto& each : leader_.take_outgoing()) {
      if (each.order)
        each.set_locations(memory_.apply(*each.order));
      static_cast<void>(
          path_.send(each.client, {frame_kind::reply, each.call, kv::encode_reply(each.content)}));
    }
  }

  transport& path_;
  kv::memory_store memory_;
  kv::leader_state leader_{{"memory", node_bytes, node_bytes, 1h}, kv::make_lru_policy()};
};

struct two_nodes {
  two_nodes() {
    backends();
    start("shm");
    start("tcp");
  }

  void start(const std::string& name) const {
    const auto memory =
        must(arena::create(node_bytes, kv::block_id_limit(node_bytes), incarnation{1}));
    const auto path = must(make_transport(name, {.listen = true, .exported = memory}));
    path->start(std::make_shared<plain_node>(*path, memory));
    ports->add(name + ":1", name, path);
  }

  kv_cache connect(const std::string& addresses) const {
    return must(kv_cache::connect_in(environment_of(ports), addresses, model));
  }

  /// Only wrong bytes are a failure, since nodes come and go.
  status store_and_load(kv_cache& cache, std::uint32_t turn) {
    const auto number = 1 + turn % 40;
    const auto keys = must(cache.keys(prompt(number, 2)));
    const kv_data source{model, 8, number};
    const kv_data loaded{model, 8};
    const auto timeout = turn % 7 == 0 ? duration{100us} : 20s;
    if (turn % 2 == 0) {
      static_cast<void>(cache.store(keys, source.tensors(), timeout));
    } else {
      auto store = cache.store_async(keys, source.tensors(), timeout);
      if (turn % 3 != 0)
        static_cast<void>(store.wait());
    }
    const auto pinned = cache.pin(keys);
    const auto blocks = turn % 3 == 0 && pinned
                            ? cache.load_async(*pinned, loaded.tensors(), timeout).wait()
                            : cache.load(keys, loaded.tensors(), timeout);
    if (blocks && !loaded.equals(source, *blocks * model.block_tokens))
      return error{errc::internal, "wrong bytes"};
    verified += blocks ? *blocks : 0;
    return {};
  }

  kv_model model = small_model();
  std::shared_ptr<stand_in_ports> ports = std::make_shared<stand_in_ports>();
  std::atomic<std::size_t> verified{0};
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(kv_threads_test, two_nodes)

BOOST_AUTO_TEST_CASE(concurrent_calls_stay_right_while_their_node_closes_and_returns) {
  auto cache = connect("shm:1,tcp:1");
  repeaters callers;
  callers.add(4, [&](std::uint32_t turn) { return store_and_load(cache, turn); });
  const auto works_over = [&](const std::string& name) {
    return eventually(
               [&] { return cache.connection().value_or(kv_connection{}).transport == name; }) &&
           eventually([this, until = verified + 40] { return verified >= until; });
  };
  for (int round = 0; round < 3; ++round) {
    BOOST_CHECK(works_over("shm"));
    ports->stop("shm:1");
    BOOST_CHECK(works_over("tcp"));
    start("shm");
  }
}

BOOST_AUTO_TEST_CASE(a_cache_closes_with_calls_in_flight) {
  const kv_data source{model, 8, 1};
  for (int round = 0; round < 20; ++round) {
    std::vector<operation<store_counts>> stores;
    {
      auto cache = connect(round % 2 == 0 ? "shm:1" : "tcp:1");
      for (token_id number = 0; number < 16; ++number)
        stores.push_back(cache.store_async(must(cache.keys(prompt(number, 2))), source.tensors()));
    }
    BOOST_CHECK(std::ranges::all_of(stores, &operation<store_counts>::done));
  }
}

BOOST_AUTO_TEST_CASE(a_waiter_makes_a_short_copy_itself_while_the_copying_threads_are_busy) {
  auto cache = connect("shm:1");
  const auto keys = must(cache.keys(prompt(1, 2)));
  const kv_data source{model, 8, 1};
  const std::array<kv_data, 3> loaded{{{model, 8}, {model, 8}, {model, 8}}};
  must(cache.store(keys, source.tensors()));
  std::atomic<int> stalled{0};
  std::vector<operation<kv_outcome>> slow;
  std::promise<void> resume;
  const auto stall = [&stalled, resumed = resume.get_future().share()](std::size_t) {
    ++stalled;
    resumed.wait();
  };
  for (const auto& each : std::span{loaded}.first(2))
    slow.push_back(cache.call_async(
        {.verb = kv_verb::load, .keys = keys, .tensors = each.tensors(), .on_layer = stall}));
  BOOST_REQUIRE(eventually([&] { return stalled == 2; }));
  BOOST_CHECK(!slow[0].wait_for(1ms));
  BOOST_CHECK(cache.load_async(keys, loaded[2].tensors()).wait_for(20s));
  BOOST_CHECK(loaded[2].equals(source, 8));
  resume.set_value();
  BOOST_CHECK_EQUAL(must(slow[0].wait()).blocks, 2U);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
