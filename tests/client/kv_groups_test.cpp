// Models whose layers are in several groups or pipeline stages, and what a client learns about
// where its blocks and its node are.

#include <support/served_node.hpp>
#include <support/temporary_folder.hpp>

#include <towpath/client/kv_worker.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <numeric>

namespace towpath::test {
namespace {

constexpr std::uint32_t states = 1;
constexpr std::uint32_t windows = 2;

/// Each group's block has 4 KiB.
kv_model hybrid_model() {
  auto model = small_model();
  const layer_shape state{4, 256, 0, layer_kind::state_space};
  const layer_shape window{4, 64, 64, layer_kind::sliding_window, 8, windows};
  model.layers = {state, model.layers[0], window, state, model.layers[1]};
  return model;
}

/// Tensors for one group's layers.
kv_data data_of(std::uint32_t group, std::size_t blocks, std::uint64_t seed = 0,
                kv_model model = hybrid_model()) {
  std::erase_if(model.layers, [group](const auto& each) { return each.group_number() != group; });
  return {model, blocks * (group == states ? 1 : block_tokens), seed};
}

kv_keys state_after(const kv_keys& keys, std::size_t blocks) {
  return must(keys.of_group(states, blocks - 1, blocks));
}

std::string hex(const block_key& key) {
  std::string text;
  for (const auto byte : key.bytes)
    text += {"0123456789abcdef"[byte >> 4U], "0123456789abcdef"[byte & 15U]};
  return text;
}

std::unique_ptr<server> start_node(const std::string& join = {}, const disk_settings& disk = {},
                                   const std::string& listen = "127.0.0.1:0") {
  return must(server::start({.listen = listen,
                             .memory = node_blocks * 4096,
                             .credentials = test_credentials(),
                             .disk = disk,
                             .cluster = {join}},
                            server::reach::control_port));
}

kv_cache connect_to(const server& node, kv_model model, kv_cache_options options = {}) {
  options.credentials = test_credentials();
  return must(kv_cache::connect(node.address(), std::move(model), options));
}

/// Two layers of three states, for a rank that has one of the four heads.
struct state_pool {
  explicit state_pool(std::string name, std::uint32_t group = states) {
    pool = {std::move(name), {}, paged_layout::page_token_latent, 3, memory, group};
    for (const std::size_t layer : {0, 1})
      pool.tensors.push_back(
          tensor_view::contiguous(&(*memory)[layer * 3 * 256], dtype::bf16, {3, 1, 256}));
  }

  std::vector<std::uint16_t> state(std::ptrdiff_t page) const {
    std::vector<std::uint16_t> values;
    for (const auto first : {page * 256, (3 + page) * 256})
      values.insert(values.end(), memory->begin() + first, memory->begin() + first + 256);
    return values;
  }

  std::shared_ptr<std::vector<std::uint16_t>> memory =
      std::make_shared<std::vector<std::uint16_t>>(2 * 3 * 256);
  kv_pool pool;
};

struct hybrid_node {
  kv_keys keys_of(token_id number, std::size_t blocks) const {
    return must(cache.keys(prompt(number, blocks)));
  }

  /// Stores a prompt's blocks, and the state after the last of them.
  void put(token_id number, std::size_t blocks) {
    const auto keys = keys_of(number, blocks);
    must(cache.store(keys, data_of(0, blocks, number).tensors()));
    must(cache.store(state_after(keys, blocks), data_of(states, 1, number).tensors()));
  }

  void restart(const disk_settings& disk) {
    node.reset();
    node = start_node({}, disk);
    cache = connect_to(*node, hybrid_model());
  }

  std::size_t count(const kv_keys& keys) {
    return std::ranges::count(must(cache.contains(keys)), true);
  }

  std::unique_ptr<server> node = start_node();
  kv_cache cache = connect_to(*node, hybrid_model());
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(kv_groups_test, hybrid_node)

// These were computed from the formulas in docs/formats.md with Python's hashlib.
BOOST_AUTO_TEST_CASE(the_keys_of_groups_never_change) {
  const auto keys = keys_of(1, 2);
  BOOST_TEST(hex(keys.blocks()[1]) ==
             "2d22f2c5cd2e4061d43534463d6ad1cc51ebb8481d222546e9b7211c746f7767");
  BOOST_TEST(hex(state_after(keys, 2).blocks()[0]) ==
             "9702eda5b34b2eabe04a6d52a638080eaa7b1a462f3ee8e505d6dd3d746f7767");
}

BOOST_AUTO_TEST_CASE(each_group_keeps_its_own_positions_and_bytes) {
  const auto keys = keys_of(1, 6);
  const auto tail = must(keys.of_group(windows, 4, 6));
  put(1, 6);
  BOOST_TEST(must(cache.store(tail, data_of(windows, 2, 9).tensors())).stored == 2);

  const auto all_states = must(cache.contains(must(keys_of(1, 7).of_group(states, 0, 7))));
  BOOST_CHECK((all_states == std::vector{false, false, false, false, false, true, false}));
  BOOST_TEST(must(cache.lookup(must(keys.of_group(windows, 3, 6)))) == 0);

  const auto blocks = data_of(0, 6);
  const auto state = data_of(states, 1);
  const auto window = data_of(windows, 2);
  BOOST_TEST(must(cache.load(keys, blocks.tensors())) == 6);
  BOOST_TEST(must(cache.load(state_after(keys, 6), state.tensors())) == 1);
  BOOST_TEST(must(cache.load(tail, window.tensors())) == 2);
  BOOST_CHECK(blocks.equals(data_of(0, 6, 1), 6 * block_tokens));
  BOOST_CHECK(state.equals(data_of(states, 1, 1), 1));
  BOOST_CHECK(window.equals(data_of(windows, 2, 9), 2 * block_tokens));
}

BOOST_AUTO_TEST_CASE(a_model_may_have_nothing_but_states) {
  auto model = hybrid_model();
  std::erase_if(model.layers, [](const auto& each) { return each.group_number() != states; });
  auto only = connect_to(*node, model);
  const auto keys = must(only.keys(prompt(1, 3)));
  const auto loaded = data_of(states, 1);
  must(only.store(state_after(keys, 3), data_of(states, 1, 5).tensors()));
  BOOST_TEST(must(only.load(state_after(keys, 3), loaded.tensors())) == 1);
  BOOST_CHECK(loaded.equals(data_of(states, 1, 5), 1));
  BOOST_CHECK(fails(only.store(keys, loaded.tensors()), errc::invalid_argument, "group 0"));
}

BOOST_AUTO_TEST_CASE(mistakes_with_groups_and_stages_are_named) {
  const auto keys = keys_of(1, 2);
  const auto invalid = errc::invalid_argument;
  BOOST_CHECK(fails(keys.of_group(0, 0, 1), invalid, "group 0"));
  BOOST_CHECK(fails(keys.of_group(states, 1, 3), invalid, "no positions from 1 up to 3"));
  BOOST_CHECK(fails(state_after(keys, 1).of_group(windows, 0, 1), invalid, "those of group 1"));
  BOOST_CHECK(fails(cache.lookup(must(keys.of_group(7, 0, 1))), invalid, "group 7"));
  BOOST_CHECK(fails(cache.store(state_after(keys, 1), data_of(0, 1).tensors()), invalid, "shape"));
  auto mixed = hybrid_model();
  mixed.layers[0].group = windows;
  BOOST_CHECK(fails(mixed.validate(), invalid, "states and tokens together"));
  BOOST_CHECK(fails(kv_cache::connect(node->address(), hybrid_model(), {.stage = 1}), invalid,
                    "no layer in stage 1"));
}

BOOST_AUTO_TEST_CASE(a_block_is_visible_once_every_rank_of_every_stage_has_stored_its_part) {
  auto model = hybrid_model();
  model.layers[3].stage = model.layers[4].stage = 1;
  const auto keys = must(kv_keys::from_tokens(model, prompt(1, 3)));
  // Each of these two groups has one layer in each stage.
  const auto share = [](const kv_data& whole, std::uint32_t stage, kv_rank rank) {
    return must(kv_tensors::dense({whole.tensors(rank).layers()[stage]}));
  };
  for (const auto group : {0U, states}) {
    const auto wanted = group == 0 ? keys : must(keys.of_group(states, 0, 3));
    const auto source = data_of(group, 3, 7);
    for (const auto stage : {1U, 0U})
      for (const auto rank : {kv_rank{0, 2}, kv_rank{1, 2}}) {
        auto writer = connect_to(*node, model, {.rank = rank, .stage = stage});
        BOOST_TEST(must(writer.lookup(wanted)) == 0);
        BOOST_TEST(must(writer.store(wanted, share(source, stage, rank))).stored == 3);
      }
    const auto loaded = data_of(group, 3);
    for (const auto stage : {0U, 1U})
      for (std::uint32_t rank = 0; rank < 4; ++rank) {
        auto reader = connect_to(*node, model, {.rank = {rank, 4}, .stage = stage});
        BOOST_TEST(must(reader.load(wanted, share(loaded, stage, {rank, 4}))) == 3);
      }
    BOOST_CHECK(loaded.equals(source, group == 0 ? 3 * block_tokens : 3));
  }
  auto last_stage = connect_to(*node, model, {.stage = 1});
  BOOST_CHECK(fails(last_stage.load(must(keys.of_group(windows, 0, 1)), kv_tensors{}),
                    errc::invalid_argument, "group 2, of which this client has no layer"));
}

BOOST_AUTO_TEST_CASE(pools_of_a_group_exchange_states_with_each_other_and_the_node) {
  auto model = hybrid_model();
  model.layers[0].kv_heads = model.layers[3].kv_heads = 1;
  const state_pool device{"device"};
  const state_pool host{"host"};
  std::iota(device.memory->begin(), device.memory->end(), 1);
  auto worker = must(kv_worker::start(connect_to(*node, model), {device.pool, host.pool}));
  const auto keys = must(worker.cache().keys(prompt(1, 4)));
  const auto last = state_after(keys, 4);

  auto copy =
      worker.transfer({.from = "device", .to = "host", .from_blocks = {2, 0}, .to_blocks = {0, 1}});
  BOOST_TEST(must(copy.wait()) == 2);
  BOOST_TEST(copy.layers() == 2);
  BOOST_CHECK(host.state(0) == device.state(2) && host.state(1) == device.state(0));
  must(worker.transfer({.from = "device", .keys = last, .from_blocks = {1}}).wait());
  BOOST_TEST(must(worker.transfer({.to = "host", .keys = last, .to_blocks = {2}}).wait()) == 1);
  BOOST_CHECK(host.state(2) == device.state(1));

  BOOST_CHECK(fails(worker.transfer({.to = "host", .keys = keys, .to_blocks = {0, 1, 2, 0}}).wait(),
                    errc::invalid_argument, "holds group 1, but the transfer is of group 0"));
  BOOST_CHECK(fails(kv_worker::start(connect_to(*node, model), {state_pool{"other", 5}.pool}),
                    errc::invalid_argument, "group 5"));
}

BOOST_AUTO_TEST_CASE(blocks_are_evicted_straight_after_the_last_state_that_needs_them) {
  put(1, 4);
  put(1, 10);
  for (token_id other = 2; other < 15; ++other)
    put(other, 3);
  // The node is full. The first prompt's blocks and its earlier state are now the last ones used,
  // so that age alone would spare them.
  const auto keys = keys_of(1, 10);
  must(cache.load(keys, data_of(0, 10).tensors()));
  must(cache.load(state_after(keys, 4), data_of(states, 1).tensors()));
  BOOST_REQUIRE_EQUAL(must(cache.remove(state_after(keys, 10))), 1U);

  put(20, 6);
  BOOST_TEST(count(keys) == 4);
  BOOST_TEST(count(state_after(keys, 4)) == 1);
  for (token_id other = 2; other < 15; ++other)
    BOOST_TEST(count(keys_of(other, 3)) + count(state_after(keys_of(other, 3), 3)) == 4);
}

BOOST_AUTO_TEST_CASE(groups_that_are_chained_leave_together) {
  const auto tail_of = [](const kv_keys& keys) {
    return must(keys.of_group(windows, 1, 3)).after(state_after(keys, 3));
  };
  for (token_id number = 1; number <= 40; ++number) {
    put(number, 3);
    must(cache.store(tail_of(keys_of(number, 3)), data_of(windows, 2, number).tensors()));
    int broken = 0;
    for (token_id earlier = 1; earlier <= number; ++earlier) {
      const auto keys = keys_of(earlier, 3);
      const auto left = count(keys) + count(state_after(keys, 3)) + count(tail_of(keys));
      broken += left != 0 && left != 6 ? 1 : 0;
    }
    BOOST_REQUIRE_EQUAL(broken, number * 6 > node_blocks ? 1 : 0);
  }
}

BOOST_AUTO_TEST_CASE(a_state_that_reaches_the_disk_before_its_blocks_still_descends_from_them) {
  for (const bool restarts : {false, true}) {
    const temporary_folder folder;
    const disk_settings small{{folder.path()}, 1 * mib};
    restart(small);
    for (token_id number = 1; number <= 8; ++number) {
      const auto keys = keys_of(number, 3);
      auto room = must(cache.allocate(keys));
      must(cache.store(state_after(keys, 3), data_of(states, 1, number).tensors()));
      must(cache.flush());
      must(cache.store(std::move(room), data_of(0, 3, number).tensors()));
    }
    if (restarts)
      restart(small);
    // Were the two unrelated, the disk would evict by age and keep the blocks, which are newer.
    must(cache.flush());
    for (token_id number = 1; number <= 8; ++number)
      must(cache.load(keys_of(number, 3), data_of(0, 3).tensors()));
    std::size_t left = 0;
    for (token_id other = 9; other < 100; ++other) {
      put(other, 3);
      must(cache.flush());
      int broken = 0;
      left = 0;
      for (token_id number = 1; number <= 8; ++number) {
        const auto found = count(keys_of(number, 3)) + count(state_after(keys_of(number, 3), 3));
        broken += found % 4 != 0 ? 1 : 0;
        left += found;
      }
      BOOST_REQUIRE_LE(broken, 1);
    }
    BOOST_TEST(left == 0);
    node.reset();
  }
}

BOOST_AUTO_TEST_CASE(a_lookup_says_where_each_block_is) {
  using enum kv_source;
  const temporary_folder folder;
  const disk_settings large{{folder.path()}, 8 * mib};
  restart(large);
  put(1, 2);
  put(2, 2);
  BOOST_CHECK((must(cache.sources(keys_of(1, 5))) == std::vector{memory, memory}));

  // The lookup reads them ahead, but they count for the disk until they have been loaded.
  restart(large);
  for (int time = 0; time < 2; ++time)
    BOOST_CHECK((must(cache.sources(keys_of(1, 5))) == std::vector{disk, disk}));
  must(cache.load(keys_of(1, 1), data_of(0, 1).tensors()));
  BOOST_CHECK((must(cache.sources(keys_of(1, 5))) == std::vector{memory, disk}));

  const auto second = start_node(node->address());
  auto other = connect_to(*second, hybrid_model());
  BOOST_REQUIRE(eventually([&] { return must(other.lookup(keys_of(2, 3))) == 2; }));
  BOOST_TEST(must(other.store(keys_of(2, 3), data_of(0, 3, 2).tensors())).stored == 1);
  BOOST_CHECK((must(other.sources(keys_of(2, 5))) == std::vector{other_node, other_node, memory}));
  BOOST_CHECK((must(cache.sources(keys_of(2, 5))) == std::vector{disk, disk, other_node}));
  BOOST_CHECK(must(cache.sources(keys_of(3, 5))).empty());
  node.reset();
}

BOOST_AUTO_TEST_CASE(a_client_says_how_it_reaches_its_node_and_tells_a_new_one_apart) {
  const auto address = node->address();
  const auto first = cache.connection().value_or(kv_connection{});
  const auto over_tcp =
      connect_to(*node, hybrid_model(), {.require = "tcp"}).connection().value_or(kv_connection{});
  BOOST_TEST(first.address == address);
  BOOST_TEST(first.transport == "shm");
  BOOST_TEST(over_tcp.transport == "tcp");
  BOOST_CHECK(first.node != incarnation{} && first.node == over_tcp.node);

  node.reset();
  BOOST_CHECK(eventually([&] { return !cache.connection(); }));
  node = start_node({}, {}, address);
  BOOST_REQUIRE(eventually([&] { return static_cast<bool>(cache.lookup(keys_of(1, 1))); }));
  const auto second = cache.connection().value_or(kv_connection{});
  BOOST_TEST(second.address == address);
  BOOST_CHECK(second.node != incarnation{} && second.node != first.node);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
