#include <support/served_node.hpp>
#include <support/temporary_folder.hpp>

#include <towpath/client/kv_worker.hpp>
#include <towpath/core/units.hpp>

namespace towpath::test {
namespace {

using block_ids = std::vector<std::int64_t>;

constexpr std::int64_t pages = 6;

/// An engine's pool for one rank, whose every byte says where in the whole model it belongs.
class engine_pool {
public:
  engine_pool(kv_model model, kv_rank rank, paged_layout layout, std::string name = "device")
      : model_(std::move(model)) {
    const auto& shape = model_.layers[0];
    const std::int64_t layers = std::ssize(model_.layers);
    const std::int64_t tokens = model_.block_tokens;
    const std::int64_t size = shape.key_size;
    const std::int64_t heads = std::max(shape.kv_heads / rank.world_size, 1U);
    const std::int64_t halves = shape.value_size == 0 ? 1 : 2;
    first_head_ = shape.kv_heads * rank.rank / rank.world_size;
    const std::map<paged_layout, block_ids> shapes{
        {paged_layout::kv_page_token_head, {2, pages, tokens, heads, size}},
        {paged_layout::page_kv_token_head, {pages, 2, tokens, heads, size}},
        {paged_layout::kv_page_head_token, {2, pages, heads, tokens, size}},
        {paged_layout::page_head_token_kv, {pages, heads, tokens, 2 * size}},
        {paged_layout::page_token_latent, {pages, tokens, size}},
        {paged_layout::fully_contiguous, {pages, layers, halves, tokens, heads, size}}};
    const auto layer_bytes = pages * halves * tokens * heads * size;
    const auto memory = std::make_shared<std::vector<std::uint8_t>>(layers * layer_bytes);
    pool = {std::move(name), {}, layout, pages, memory};
    for (std::int64_t at = 0; at < (layout == paged_layout::fully_contiguous ? 1 : layers); ++at)
      pool.tensors.push_back(
          tensor_view::contiguous(&(*memory)[at * layer_bytes], dtype::u8, shapes.at(layout)));
    views_ = must(kv_tensors::paged(pool.tensors, layout));
  }

  void fill(const block_ids& where) const {
    visit(where, [](std::uint8_t& byte, std::uint8_t right) { byte = right; });
  }

  bool has(const block_ids& where) const {
    bool same = true;
    visit(where, [&same](std::uint8_t byte, std::uint8_t right) { same = same && byte == right; });
    return same;
  }

  kv_pool pool;

private:
  template <class Visit>
  void visit(const block_ids& where, Visit each) const {
    std::uint64_t half = 0;
    for (const auto& layer : views_.layers())
      for (const auto* view : {&layer.keys, &layer.values})
        for (std::size_t block = 0; !view->shape.empty() && block < where.size(); ++block, ++half)
          for (std::int64_t at = 0; at < view->elements() / pages; ++at) {
            const auto& steps = view->strides;
            const auto [rest, column] = std::div(at, view->shape[3]);
            const auto [head, token] = std::div(rest, view->shape[2]);
            const auto place = ((half * 64 + first_head_ + head) * 64 + token) * 256 + column;
            each(static_cast<std::uint8_t*>(view->data)[where[block] * steps[0] + head * steps[1] +
                                                        token * steps[2] + column * steps[3]],
                 static_cast<std::uint8_t>((place + 1) * 0x9e3779b97f4a7c15U >> 56U));
          }
  }

  kv_model model_;
  std::int64_t first_head_;
  kv_tensors views_;
};

kv_model byte_model(std::uint32_t heads, std::uint32_t value_size = 64) {
  return {"test/bytes", "r1", dtype::u8, block_tokens, {3, {heads, 64, value_size}}};
}

struct with_disk {
  kv_worker start(const kv_model& model, std::vector<kv_pool> pools, kv_rank rank = {},
                  const kv_worker_options& options = {.wait_for_group = false}) const {
    return must(kv_worker::start(node.connect(model, rank), std::move(pools), options));
  }

  /// Stores with `writers` ranks and loads with `readers`.
  void reshard(const kv_model& model, paged_layout from, std::uint32_t writers, paged_layout to,
               std::uint32_t readers) {
    const auto keys = must(kv_keys::from_tokens(model, prompt(++last_prompt, 3)));
    for (std::uint32_t rank = 0; rank < writers; ++rank) {
      const engine_pool source{model, {rank, writers}, from};
      source.fill({4, 0, 3});
      auto worker = start(model, {source.pool}, {rank, writers}, {"writers", false});
      const auto last_with_a_part = writers - std::max(writers / model.layers[0].kv_heads, 1U);
      BOOST_REQUIRE_EQUAL(must(worker.cache().lookup(keys)), rank > last_with_a_part ? 3U : 0U);
      must(worker.transfer({.from = "device", .keys = keys, .from_blocks = {4, 0, 3}}).wait());
    }
    for (std::uint32_t rank = 0; rank < readers; ++rank) {
      const engine_pool target{model, {rank, readers}, to};
      auto worker = start(model, {target.pool}, {rank, readers}, {"readers", false});
      BOOST_REQUIRE_EQUAL(
          must(worker.transfer({.to = "device", .keys = keys, .to_blocks = {1, 5, 2}}).wait()), 3U);
      BOOST_CHECK_MESSAGE(target.has({1, 5, 2}), to_string(from) << " to " << to_string(to));
    }
  }

  temporary_folder folder;
  served node{{{folder.path()}, 8 * mib}};
  token_id last_prompt = 0;
};

constexpr auto vllm = paged_layout::kv_page_token_head;

} // namespace

BOOST_FIXTURE_TEST_SUITE(kv_worker_test, with_disk)

BOOST_AUTO_TEST_CASE(blocks_stored_under_any_layout_load_under_any_other) {
  for (const auto from : all_paged_layouts)
    for (const auto to : all_paged_layouts)
      if (from != paged_layout::page_token_latent && to != paged_layout::page_token_latent)
        reshard(byte_model(4), from, 1, to, 1);
}

BOOST_AUTO_TEST_CASE(blocks_load_under_another_parallel_size_and_count_only_when_whole) {
  reshard(byte_model(8), vllm, 2, paged_layout::page_head_token_kv, 4);
  reshard(byte_model(8), paged_layout::fully_contiguous, 4, vllm, 1);
  reshard(byte_model(2), vllm, 4, vllm, 8);
  reshard(byte_model(1, 0), paged_layout::page_token_latent, 2, paged_layout::fully_contiguous, 4);
}

BOOST_AUTO_TEST_CASE(a_transfer_goes_between_any_two_tiers) {
  const auto model = byte_model(4);
  const engine_pool device{model, {}, vllm};
  const engine_pool host{model, {}, paged_layout::fully_contiguous, "host"};
  auto worker = start(model, {device.pool, host.pool});
  const auto keys = must(worker.cache().keys(prompt(1, 2)));
  const auto moves = [&](const char* from, const char* to, block_ids source, block_ids target) {
    return must(worker.transfer({from, to, keys, std::move(source), std::move(target)}).wait());
  };
  device.fill({3, 1});
  BOOST_CHECK_EQUAL(moves("device", "host", {3, 1}, {0, 5}), 2U);
  BOOST_CHECK(moves("host", "host", {0, 5}, {2, 1}) == 2 && host.has({2, 1}));
  BOOST_CHECK_EQUAL(moves("host", "disk", {2, 1}, {}), 2U);
  node.put(9, node_blocks);
  BOOST_CHECK_EQUAL(moves("memory", "device", {}, {4, 5}), 0U);
  BOOST_CHECK_EQUAL(moves("disk", "memory", {}, {}), 2U);
  BOOST_CHECK(moves("memory", "device", {}, {4, 5}) == 2 && device.has({4, 5}));
  node.put(8, node_blocks);
  BOOST_CHECK(moves("disk", "device", {}, {0, 2}) == 2 && device.has({0, 2}));
  BOOST_CHECK_EQUAL(moves("memory", "disk", {}, {}), 2U);
}

BOOST_AUTO_TEST_CASE(a_prompt_longer_than_memory_passes_through_it_both_ways) {
  constexpr std::size_t blocks = 5 * node_blocks + 3;
  BOOST_CHECK_EQUAL(node.put(1, blocks).stored, blocks);
  const kv_data loaded{small_model(), blocks * block_tokens};
  BOOST_CHECK_EQUAL(must(node.cache.load(node.keys_of(1, blocks), loaded.tensors())), blocks);
  BOOST_CHECK(loaded.equals({small_model(), blocks * block_tokens, 1}, blocks * block_tokens));
  BOOST_CHECK_EQUAL(node.put(1, blocks).skipped, blocks);
  BOOST_CHECK(node.reports("\"leases\":0"));
}

BOOST_AUTO_TEST_CASE(the_first_layer_is_ready_before_the_last_is_touched_and_a_cancel_stops_there) {
  const auto model = byte_model(4);
  const engine_pool device{model, {}, vllm};
  auto worker = start(model, {device.pool});
  const auto keys = must(worker.cache().keys(prompt(1, 1)));
  device.fill({0});
  must(worker.transfer({.from = "device", .keys = keys, .from_blocks = {0}}).wait());
  const auto first_byte = [&device](std::size_t layer, std::int64_t page) {
    return *static_cast<std::uint8_t*>(device.pool.tensors[layer].select(1, page)->data);
  };
  // Memory is pinned full, so that the load waits until its callback is in place.
  node.put(2, node_blocks);
  auto pins = must(node.cache.pin(node.keys_of(2, node_blocks)));
  auto load = worker.transfer({.to = "device", .keys = keys, .to_blocks = {1}});
  load.on_layer(0, [&load] { load.cancel(); });
  must(pins.release());
  BOOST_CHECK(fails(load.wait(), errc::cancelled));
  BOOST_CHECK(load.layers_done() == 1 && first_byte(0, 1) == first_byte(0, 0) &&
              first_byte(2, 1) == 0);
  BOOST_CHECK(fails(load.wait_for_layer(2), errc::cancelled));

  auto again = worker.transfer({.to = "device", .keys = keys, .to_blocks = {1}});
  must(again.wait_for_layer(2));
  BOOST_CHECK(again.layers_done() == 3 && device.has({1}));
}

BOOST_AUTO_TEST_CASE(a_group_starts_once_every_rank_has_joined_and_a_lost_rank_can_be_replaced) {
  const auto model = byte_model(4);
  const auto pool = engine_pool{model, {0, 2}, vllm}.pool;
  auto first = start(model, {pool}, {0, 2});
  BOOST_CHECK(node.reports("\"workers\":1,\"ready\":false") && !first.startup().done());
  BOOST_CHECK(fails(start(model, {pool}, {0, 2}).startup().wait(), errc::invalid_argument,
                    "another worker has rank 0"));
  BOOST_CHECK(fails(start(model, {engine_pool{model, {1, 4}, vllm}.pool}, {1, 4}).startup().wait(),
                    errc::invalid_argument, "world size of 2, not 4"));
  for (int life = 0; life < 2; ++life) {
    BOOST_CHECK(node.reports("\"workers\":1"));
    const auto second = start(model, {pool}, {1, 2}, {});
    BOOST_CHECK(must(first.startup().wait()) == 2 && node.reports("\"ready\":true"));
  }
  BOOST_CHECK(fails(kv_worker::start(node.connect(model, {1, 2}), {pool}, {"alone", true, 2s}),
                    errc::timeout, "still waits for rank 0"));
}

BOOST_AUTO_TEST_CASE(a_layout_is_guessed_only_when_a_single_one_fits) {
  const auto model = byte_model(8);
  auto pool = engine_pool{model, {}, vllm}.pool;
  pool.layout.reset();
  must(kv_pools::create(model, {}, {pool}));
  pool.blocks = 2;
  BOOST_CHECK(fails(kv_pools::create(model, {}, {pool}), errc::invalid_argument,
                    "no layout makes 2 blocks"));
  for (auto& tensor : pool.tensors)
    tensor = *tensor.slice(1, 0, 2);
  BOOST_CHECK(fails(kv_pools::create(model, {}, {pool}), errc::invalid_argument,
                    "declare the layout: kv_page_token_head or page_kv_token_head"));
}

BOOST_AUTO_TEST_CASE(a_wrong_pair_of_tier_and_buffer_is_refused_with_the_reason) {
  const auto model = byte_model(4);
  auto pool = engine_pool{model, {}, vllm}.pool;
  auto on_gpu = pool;
  on_gpu.name = "gpu";
  for (auto& tensor : on_gpu.tensors)
    tensor.device = {device_kind::cuda};
  auto worker = start(model, {pool, on_gpu});
  const auto keys = must(worker.cache().keys(prompt(1, 1)));
  const auto outcome = [&](const char* from, const char* to, block_ids source,
                           block_ids target = {}) {
    return worker.transfer({from, to, keys, std::move(source), std::move(target)}).wait();
  };
  const auto cpu_only = backend_constraints::on_devices({device_kind::cpu});
  must(backend_registry::global().add({"tier", "zip", -1, {}, {{"store", cpu_only}}}));
  BOOST_CHECK(fails(outcome("gpu", "zip", {0}), errc::no_capable_backend, "is cuda, not cpu"));
  BOOST_CHECK(fails(outcome("gpu", "disk", {0}), errc::no_capable_backend, "cuda"));
  BOOST_CHECK(fails(outcome("device", "gpu", {0}, {0}), errc::no_capable_backend, "cuda"));
  BOOST_CHECK(fails(outcome("device", "tape", {0}), errc::not_found,
                    "no tier named \"tape\"; it has: memory, disk"));
  BOOST_CHECK(fails(outcome("device", "s3", {0}), errc::not_found, "it has: memory, disk"));
  BOOST_CHECK(fails(outcome("device", "disk", {pages}), errc::invalid_argument, "no page 6"));
  BOOST_CHECK(
      fails(outcome("device", "disk", {}), errc::invalid_argument, "only 0 source block ids"));
  BOOST_CHECK(fails(outcome("device", "device", {0, 1}, {1, 2}), errc::invalid_argument,
                    "block 1 is both"));
}

BOOST_AUTO_TEST_CASE(each_transfer_has_its_own_pool_and_pages_whatever_came_before) {
  const auto model = byte_model(2);
  const engine_pool first{model, {}, paged_layout::kv_page_token_head};
  const engine_pool second{model, {}, paged_layout::kv_page_head_token, "spare"};
  auto worker = start(model, {first.pool, second.pool});
  const auto keys = must(worker.cache().keys(prompt(1, 2)));
  first.fill({0, 1});
  must(worker.transfer({.from = "device", .keys = keys, .from_blocks = {0, 1}}).wait());
  const auto load = [&](const std::string& pool, const block_ids& ids) {
    return worker.transfer({.to = pool, .keys = keys, .to_blocks = ids}).wait();
  };
  must(load("device", {2, 3}));
  must(load("device", {5, 4}));
  BOOST_CHECK(fails(load("device", {0, pages}), errc::invalid_argument, "there is no page"));
  BOOST_CHECK(fails(load("device", {2, 2}), errc::invalid_argument, "two blocks"));
  must(load("spare", {3, 0}));
  BOOST_CHECK(first.has({2, 3}) && first.has({5, 4}) && second.has({3, 0}));
}

BOOST_AUTO_TEST_CASE(a_worker_keeps_its_tensors_alive) {
  const auto model = byte_model(4);
  auto pool = engine_pool{model, {}, vllm}.pool;
  const std::weak_ptr memory = pool.owner;
  std::optional worker = start(model, {std::exchange(pool, {})});
  BOOST_CHECK(!memory.expired());
  worker.reset();
  BOOST_CHECK(memory.expired());
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
