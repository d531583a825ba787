#include <support/served_node.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/core/copy/copy_plan.hpp>

#include <atomic>
#include <numeric>
#include <random>

namespace towpath::test {
namespace {

/// Stores with `from_world` ranks and loads with `to_world`.
bool survives_resharding(const served& cluster, const kv_model& model, std::uint32_t from_world,
                         std::uint32_t to_world) {
  const kv_data source{model, 12, 5};
  const kv_data loaded{model, 12};
  const auto keys = must(kv_keys::from_tokens(model, prompt(from_world, 3)));
  for (std::uint32_t rank = 0; rank < from_world; ++rank)
    must(
        cluster.connect(model, {rank, from_world}).store(keys, source.tensors({rank, from_world})));
  for (std::uint32_t rank = 0; rank < to_world; ++rank)
    if (must(cluster.connect(model, {rank, to_world})
                 .load(keys, loaded.tensors({rank, to_world}))) != 3)
      return false;
  return loaded.equals(source, 12);
}

} // namespace

BOOST_FIXTURE_TEST_SUITE(kv_cache_test, served)

BOOST_AUTO_TEST_CASE(a_longer_prompt_loads_its_cached_prefix_in_three_round_trips) {
  BOOST_CHECK_EQUAL(put(1, 3).stored, 3U);
  auto other = connect();
  const kv_data loaded{model, 50 * block_tokens};
  BOOST_CHECK_EQUAL(must(other.load(keys_of(1, 50), loaded.tensors())), 3U);
  BOOST_CHECK(loaded.equals({model, 12, 1}, 12));
  const auto counts = must(other.store(keys_of(1, 50), loaded.tensors()));
  BOOST_CHECK(counts.stored == 47 && counts.skipped == 3 && counts.refused == 0);
  BOOST_CHECK_EQUAL(other.round_trips(), 3U);
  BOOST_CHECK(reports(R"("leases":0)"));
}

BOOST_AUTO_TEST_CASE(contains_is_being_stored_and_remove_answer_for_each_key) {
  put(1, 2);
  const auto keys = keys_of(1, 4);
  auto space = must(cache.allocate(keys_of(1, 3)));
  BOOST_CHECK_EQUAL(space.blocks(), 1U);
  BOOST_CHECK((must(cache.contains(keys)) == std::vector{true, true, false, false}));
  BOOST_CHECK(
      (must(cache.is_being_stored_async(keys).wait()) == std::vector{false, false, true, false}));
  BOOST_CHECK_EQUAL(must(cache.lookup(keys)), 2U);
  const kv_data data{model, 12, 1};
  auto storing = cache.store_async(std::move(space), data.tensors());
  BOOST_CHECK_EQUAL(must(storing.wait()).stored, 1U);
  BOOST_CHECK_EQUAL(must(cache.remove_async(keys_of(1, 1)).wait()), 1U);
  BOOST_CHECK((must(cache.contains_async(keys).wait()) == std::vector{false, true, true, false}));
  BOOST_CHECK_EQUAL(must(cache.lookup_async(keys).wait()), 0U);
}

BOOST_AUTO_TEST_CASE(an_empty_request_succeeds) {
  BOOST_CHECK_EQUAL(put(1, 0).stored, 0U);
  BOOST_CHECK_EQUAL(must(cache.load(keys_of(1, 0), kv_data{model, 0}.tensors())), 0U);
  BOOST_CHECK(must(cache.pin(keys_of(1, 0))).release());
}

BOOST_AUTO_TEST_CASE(another_adapter_tenant_revision_or_dtype_is_a_miss) {
  const auto before = keys_of(1, 2);
  must(cache.set_revision("r2"));
  must(cache.store(before, kv_data{model, 8, 1}.tensors()));
  BOOST_CHECK_EQUAL(must(cache.lookup(keys_of(1, 2))), 0U);
  must(cache.set_revision("r1"));
  BOOST_CHECK_EQUAL(must(cache.lookup(keys_of(1, 2))), 2U);
  for (const auto& scope : {kv_scope{"tenant"}, kv_scope{"", {"adapter"}}, kv_scope{"", {"image"}}})
    BOOST_CHECK_EQUAL(must(cache.lookup(must(cache.keys(prompt(1, 2), scope)))), 0U);
  model.type = dtype::f16;
  auto half = connect(model);
  BOOST_CHECK_EQUAL(must(half.lookup(must(half.keys(prompt(1, 2))))), 0U);
  BOOST_CHECK(fails(half.lookup(before), errc::invalid_argument, "another dtype"));
}

BOOST_AUTO_TEST_CASE(an_engines_keys_are_found_one_by_one) {
  const std::vector<std::string> names{"a", std::string{"\0\xff", 2}, ""};
  const kv_data data{model, 12, 1};
  must(cache.store(must(cache.engine_keys(names, {}, {.chained = false, .parent = "absent"})),
                   data.tensors()));
  BOOST_CHECK_EQUAL(must(cache.lookup(must(cache.engine_keys(std::span{names}.subspan(1))))), 2U);
}

BOOST_AUTO_TEST_CASE(pins_outlast_eviction_and_are_released_once) {
  put(1, 4);
  auto pinned = must(cache.pin_async(keys_of(1, 6)).wait());
  BOOST_CHECK_EQUAL(put(2, node_blocks).refused, 4U);
  const kv_data loaded{model, 24};
  BOOST_CHECK(fails(connect().load(pinned, loaded.tensors()), errc::stale_handle));
  BOOST_CHECK_EQUAL(must(cache.load_async(pinned, loaded.tensors()).wait()), 4U);
  BOOST_CHECK(loaded.equals({model, 16, 1}, 16));
  must(pinned.release());
  BOOST_CHECK(fails(pinned.release(), errc::stale_handle));
  BOOST_CHECK(fails(cache.load(pinned, loaded.tensors()), errc::stale_handle));
  BOOST_CHECK_EQUAL(put(2, node_blocks).stored, 4U);
}

BOOST_AUTO_TEST_CASE(with_every_block_pinned_a_store_waits_times_out_or_is_cancelled) {
  put(1, node_blocks);
  auto pinned = must(cache.pin(keys_of(1, node_blocks)));
  const kv_data data{model, 4, 2};
  BOOST_CHECK(fails(cache.store(keys_of(2, 1), data.tensors(), 50ms), errc::timeout));
  auto cancelled = cache.store_async(keys_of(2, 1), data.tensors());
  auto patient = cache.store_async(keys_of(3, 1), data.tensors());
  std::atomic<int> callbacks{0};
  patient.on_done([&callbacks] { ++callbacks; });
  cancelled.cancel();
  BOOST_CHECK(fails(cancelled.wait(), errc::cancelled));
  BOOST_CHECK(reports(R"("waiting_stores":1)") && !patient.done());
  must(pinned.release());
  BOOST_CHECK_EQUAL(must(patient.wait()).stored, 1U);
  BOOST_CHECK(eventually([&callbacks] { return callbacks == 1; }));
}

BOOST_AUTO_TEST_CASE(dropped_operations_leave_no_lease_and_no_write) {
  put(1, 16);
  for (int round = 0; round < 500; ++round) {
    // Freed at once, so the sanitizers would see a late write.
    const kv_data loaded{model, 64};
    const auto load =
        cache.load_async(keys_of(1, 16), loaded.tensors(), round % 3 == 0 ? 20us : 10s);
    const auto pin = cache.pin_async(keys_of(1, 16));
    const auto space = cache.allocate_async(keys_of(2, 4));
    std::this_thread::sleep_for(round % 8 * 20us);
  }
  BOOST_CHECK(reports(R"("leases":0)"));
  BOOST_CHECK_EQUAL(must(cache.lookup(keys_of(1, 16))), 16U);
}

BOOST_AUTO_TEST_CASE(threads_that_evict_each_other_get_right_bytes_or_a_miss) {
  std::atomic<std::size_t> wrong{0};
  std::atomic<std::size_t> hits{0};
  auto second = connect();
  const auto work = [&](kv_cache& client, std::uint64_t seed) {
    std::mt19937_64 random{seed};
    for (int round = 0; round < 100; ++round) {
      const auto number = static_cast<token_id>(1 + random() % 12);
      const kv_data source{model, 40, number};
      const kv_data loaded{model, 40};
      const auto blocks = round % 2 == 0
                              ? client.load(keys_of(number, 10), loaded.tensors())
                              : client.load_async(keys_of(number, 10), loaded.tensors()).wait();
      hits += blocks ? *blocks : 0;
      wrong += blocks && loaded.equals(source, *blocks * block_tokens) &&
                       client.store(keys_of(number, 10), source.tensors())
                   ? 0
                   : 1;
    }
  };
  {
    const std::array threads{std::jthread{work, std::ref(cache), 1},
                             std::jthread{work, std::ref(cache), 2},
                             std::jthread{work, std::ref(second), 3}};
  }
  BOOST_CHECK(wrong == 0 && hits > 0);
}

BOOST_AUTO_TEST_CASE(the_declared_layout_is_used_when_every_dimension_is_equal) {
  // Two pages, tokens, heads and halves, so no guess from the shape could tell these apart.
  const kv_model square{"square", "", dtype::u8, 2, {{2, 2, 2}}};
  auto client = connect(square);
  const auto keys = must(client.keys(std::vector<token_id>{1, 2}));
  std::array<std::uint8_t, 32> pages{};
  std::iota(pages.begin(), pages.end(), 0);
  const auto keys_in_page_one = [&](paged_layout layout, std::vector<std::int64_t> shape) {
    const std::array layers{tensor_view::contiguous(pages.data(), dtype::u8, std::move(shape))};
    must(client.remove(keys));
    must(client.store(keys, must(kv_tensors::paged(layers, layout)).at_pages({1})));
    const kv_data loaded{square, 2};
    must(client.load(keys, loaded.tensors()));
    const auto* first = static_cast<const std::uint8_t*>(loaded.layers()[0].keys.data);
    return std::vector<int>(first, first + 8);
  };
  BOOST_CHECK((keys_in_page_one(paged_layout::kv_page_token_head, {2, 2, 2, 2, 2}) ==
               std::vector{8, 9, 12, 13, 10, 11, 14, 15}));
  BOOST_CHECK((keys_in_page_one(paged_layout::page_kv_token_head, {2, 2, 2, 2, 2}) ==
               std::vector{16, 17, 20, 21, 18, 19, 22, 23}));
  BOOST_CHECK((keys_in_page_one(paged_layout::kv_page_head_token, {2, 2, 2, 2, 2}) ==
               std::vector{8, 9, 10, 11, 12, 13, 14, 15}));
  BOOST_CHECK((keys_in_page_one(paged_layout::page_head_token_kv, {2, 2, 2, 4}) ==
               std::vector{16, 17, 20, 21, 24, 25, 28, 29}));
  const std::array wrong{tensor_view::contiguous(pages.data(), dtype::u8, {4, 2, 2, 2, 1})};
  BOOST_CHECK(fails(kv_tensors::paged(wrong, paged_layout::kv_page_token_head),
                    errc::invalid_argument, "the layout is [2, pages"));
}

BOOST_AUTO_TEST_CASE(layers_of_different_shapes_are_stored_as_groups_by_any_ranks) {
  model.layers = {{4, 24, 16}, {2, 7, 9, layer_kind::sliding_window, 128}, {4, 24, 16}, {1, 72, 0}};
  BOOST_CHECK(survives_resharding(*this, model, 1, 2));
  BOOST_CHECK(survives_resharding(*this, model, 2, 4));
  BOOST_CHECK(survives_resharding(*this, model, 8, 1));
  BOOST_CHECK(fails(kv_cache::connect(node->address(), model, {.rank = {0, 3}}),
                    errc::invalid_argument, "4 KV heads"));
}

BOOST_AUTO_TEST_CASE(tensors_that_do_not_fit_are_refused_before_anything_moves) {
  put(1, 2);
  const auto keys = keys_of(1, 2);
  const kv_data small{model, 7};
  const kv_data right{model, 8};
  const auto with = [&right](auto change) {
    auto layers = right.layers();
    change(layers);
    return must(kv_tensors::dense(layers));
  };
  BOOST_CHECK(fails(cache.load(keys, small.tensors()), errc::invalid_argument, "hold only 1"));
  BOOST_CHECK(fails(cache.load(keys, right.tensors({0, 2})), errc::invalid_argument,
                    "needs [4, tokens, 32]"));
  BOOST_CHECK(fails(cache.load(keys, right.tensors().at_pages({0, 2})), errc::invalid_argument,
                    "no page 2"));
  BOOST_CHECK(fails(cache.load(keys, right.tensors().at_pages({1, 1})), errc::invalid_argument,
                    "two blocks"));
  BOOST_CHECK(fails(cache.load(keys, with([](auto& l) { l.pop_back(); })), errc::invalid_argument,
                    "1 layers"));
  BOOST_CHECK(fails(cache.load(keys, with([](auto& l) { l[1].values.type = dtype::f16; })),
                    errc::invalid_argument, "values of layer 1: the dtype is float16"));
  BOOST_CHECK(
      fails(cache.store(keys, with([](auto& l) { l[0].keys.device.kind = device_kind::cuda; })),
            errc::no_capable_backend, "cuda"));
  BOOST_CHECK(small.is_zero() && right.is_zero());
}

BOOST_AUTO_TEST_CASE(an_override_is_captured_when_work_is_submitted) {
  static std::atomic<int> calls{0};
  auto counting = portable_copy_kernels;
  counting.cached.pack = [](const run_move& job) {
    ++calls;
    return portable_copy_kernels.cached.pack(job);
  };
  must(backends().add({"copy", "counting", -1, {}, {{"copy", {}}}, counting}));
  put(1, node_blocks);
  auto pinned = must(cache.pin(keys_of(1, node_blocks)));
  const kv_data data{model, 4, 2};
  auto store = [&] {
    const scoped_backend chosen{"copy", "counting"};
    return cache.store_async(keys_of(2, 1), data.tensors());
  }();
  BOOST_CHECK_EQUAL(calls, 0);
  must(pinned.release());
  must(store.wait());
  BOOST_CHECK_GT(calls, 0);
  BOOST_CHECK(fails(kv_cache::connect(node->address(), model, {.require = "pigeon"}),
                    errc::not_found, "known: cuda, shm"));
  BOOST_CHECK(fails(kv_cache::embed({.memory = 4096}, model, {.require = "tcp"}),
                    errc::no_capable_backend, "does not offer the transport \"tcp\""));
}

BOOST_AUTO_TEST_CASE(a_store_over_the_write_limit_takes_several_rounds) {
  auto embedded =
      must(kv_cache::embed({.memory = node_blocks * 4096, .client_write_limit = 8192}, model));
  const kv_data source{model, 28, 1};
  const kv_data loaded{model, 28};
  BOOST_CHECK_EQUAL(must(embedded.store(keys_of(1, 7), source.tensors())).stored, 7U);
  BOOST_CHECK_EQUAL(must(embedded.load(keys_of(1, 7), loaded.tensors())), 7U);
  BOOST_CHECK(loaded.equals(source, 28));
}

BOOST_AUTO_TEST_CASE(operations_end_when_their_cache_or_their_node_does) {
  put(1, node_blocks);
  const auto pinned = must(cache.pin(keys_of(1, node_blocks)));
  auto abandoned = connect().allocate_async(keys_of(2, 1));
  BOOST_CHECK(fails(abandoned.wait(), errc::cancelled, "closed"));
  auto waiting = cache.allocate_async(keys_of(2, 1));
  const auto address = node->address();
  node = nullptr;
  BOOST_CHECK(fails(waiting.wait(), errc::peer_lost, address));
  BOOST_CHECK(fails(cache.lookup(keys_of(1, 1)), errc::peer_lost));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
