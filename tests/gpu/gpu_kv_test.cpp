#include <support/gpus.hpp>
#include <support/random_tensors.hpp>
#include <support/served_node.hpp>
#include <support/temporary_folder.hpp>

#include <towpath/cli/bench/gpu_interference.hpp>
#include <towpath/client/kv_worker.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/kv/tiers/disk/kept_files.hpp>

#include <algorithm>
#include <fstream>

namespace towpath::test {
namespace {

using block_ids = std::vector<std::int64_t>;

constexpr std::int64_t pages = 8;
constexpr std::int64_t layers = 3;
constexpr std::int64_t heads = 2;
constexpr std::int64_t tokens = block_tokens;

/// With a size of 128, a head's tokens are a whole chunk, which a GPU checksums itself.
kv_model model_of(std::uint32_t size) {
  return {"test/gpu", "r1", dtype::bf16, tokens, {layers, {heads, size, size}}};
}

/// Random pages on the CPU, and their copy on the GPU.
class two_pools {
public:
  two_pools(gpu::port& way, std::int64_t size, paged_layout layout, std::uint64_t seed)
      : bytes_(seeded{std::mt19937_64{seed}}.noise(layers * pages * heads * tokens * size * 4)),
        mirror_(way, bytes_), host{"host", {}, layout, pages}, device{"device", {}, layout, pages} {
    const auto shape = layout == paged_layout::page_head_token_kv
                           ? block_ids{pages, heads, tokens, 2 * size}
                           : block_ids{2, pages, tokens, heads, size};
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      host.tensors.push_back(tensor_view::contiguous(
          &bytes_[layer * pages * heads * tokens * size * 4], dtype::bf16, shape));
      device.tensors.push_back(mirror_.of(host.tensors.back()));
    }
  }

  /// Those pages of the CPU's pool, in no layout.
  bytes contents(const block_ids& which) const {
    bytes all;
    const auto views = must(kv_tensors::paged(host.tensors, *host.layout));
    for (const auto page : which)
      for (const auto& layer : views.layers())
        for (const auto* half : {&layer.keys, &layer.values})
          std::ranges::copy(flatten(must(half->select(0, page))), std::back_inserter(all));
    return all;
  }

  bytes fetched(const block_ids& which) const {
    mirror_.fetch();
    return contents(which);
  }

private:
  bytes bytes_;
  gpu_mirror mirror_;

public:
  kv_pool host;
  kv_pool device;
};

struct gpu_engines : with_gpu {
  explicit gpu_engines(const std::string& io = "auto", std::uint32_t size = 128)
      : node{{.directories = {folder.path()}, .size = 8 << 20, .io = io}}, model(model_of(size)),
        writer(*way, size, paged_layout::kv_page_token_head, 1),
        reader(*way, size, paged_layout::page_head_token_kv, 2) {}

  kv_worker start(std::vector<kv_pool> pools, const std::string& require = {}) const {
    return must(kv_worker::start(
        must(kv_cache::connect(node.node->address(), model,
                               {.credentials = node.credentials, .require = require})),
        std::move(pools)));
  }

  kv_keys keys(token_id number, std::size_t blocks = 4) const {
    return must(kv_keys::from_tokens(model, prompt(number, blocks)));
  }

  /// Leaves prompt 1 on disk alone.
  void store_and_evict() const {
    auto storing = start({writer.device});
    must(storing.transfer({"device", "disk", keys(1), from}).wait());
    for (token_id other = 2; must(storing.transfer({"memory", "memory", keys(1)}).wait()) != 0;
         ++other) {
      must(storing.transfer({"device", "disk", keys(other), from}).wait());
      must(storing.transfer({"", "device", keys(other), {}, {0, 1, 2, 3}}).wait());
    }
  }

  /// Stores from the GPU, which has the worker's arena pinned, and waits for that.
  void pin_arena_of(kv_worker& worker, token_id fresh_prompt) const {
    const auto before = gpus->count().pinned_bytes;
    must(worker.transfer({"device", "", keys(fresh_prompt, 1), {0}}).wait());
    BOOST_REQUIRE(eventually([&] { return gpus->count().pinned_bytes > before; }));
  }

  std::size_t load() const {
    return must(start({reader.device}).transfer({"", "device", keys(1), {}, into}).wait());
  }

  temporary_folder folder;
  served node;
  kv_model model;
  two_pools writer;
  two_pools reader;
  block_ids from{6, 4, 7, 5};
  block_ids into{1, 7, 2, 0};
};

} // namespace

BOOST_AUTO_TEST_SUITE(gpu_kv_test)

BOOST_AUTO_TEST_CASE(blocks_go_between_any_devices_and_layouts) {
  for (const std::uint32_t size : {128, 24})
    for (const std::string path : {"shm", "tcp", "unpinned"}) {
      const gpu_engines both{"auto", size};
      if (both.gpus)
        both.gpus->set({.can_pin = path != "unpinned"});
      auto storing = both.start({both.writer.host, both.writer.device}, path == "tcp" ? path : "");
      auto loading = both.start({both.reader.host, both.reader.device}, path == "tcp" ? path : "");
      if (both.gpus && path == "shm") {
        both.pin_arena_of(storing, 98);
        both.pin_arena_of(loading, 99);
      }
      for (token_id sides = 0; sides < 6; ++sides) {
        const bool by_layer = sides >= 3;
        const block_ids into{sides, 7, 6, (sides + 1) % 6};
        const auto keys = both.keys(sides + 1);
        must(storing
                 .transfer(
                     {sides % 3 == 0 ? "host" : "device", "", keys, both.from, {}, 30s, by_layer})
                 .wait());
        auto load = loading.transfer(
            {"", sides % 3 == 1 ? "host" : "device", keys, {}, into, 30s, by_layer});
        BOOST_REQUIRE_EQUAL(must(load.wait()), 4U);
        BOOST_REQUIRE((sides % 3 == 1 ? both.reader.contents(into) : both.reader.fetched(into)) ==
                      both.writer.contents(both.from));
      }
    }
}

BOOST_FIXTURE_TEST_CASE(pools_copy_between_devices_with_no_node, gpu_engines) {
  auto source = writer.device;
  source.name = "source";
  auto worker = start({source, writer.host, reader.device});
  auto back = start({source, reader.host});
  must(worker.transfer({"source", "device", {}, {6, 6}, {0, 1}}).wait());
  must(worker.transfer({"host", "device", {}, {3}, {2}}).wait());
  BOOST_CHECK(reader.fetched({0, 1, 2}) == writer.contents({6, 6, 3}));
  must(back.transfer({"source", "host", {}, from, into}).wait());
  BOOST_CHECK(reader.contents(into) == writer.contents(from));
}

BOOST_FIXTURE_TEST_CASE(a_batch_is_one_launch_or_one_for_each_layer, gpu_engines,
                        TOWPATH_ON_THE_DOUBLE) {
  auto worker = start({writer.device});
  pin_arena_of(worker, 99);
  const auto before = gpus->count().launches;
  must(worker.transfer({.from = "device", .keys = keys(1), .from_blocks = from, .by_layer = false})
           .wait());
  BOOST_TEST(gpus->count().launches == before + 1);
  const auto callers = must(way->hardware().make_stream());
  gpus->hold(callers->handle(), true);
  must(callers->copy(0, 0, 0));
  auto load = worker.transfer(
      {.to = "device", .keys = keys(1), .to_blocks = into, .stream = callers->handle()});
  std::vector<std::size_t> left_at_each_layer;
  for (std::size_t layer = 0; layer < layers; ++layer)
    load.on_layer(layer, [&] { left_at_each_layer.push_back(gpus->count().queued); });
  BOOST_CHECK(fails(
      worker.transfer({"device", "", keys(2), from, {}, 50ms, true, callers->handle()}).wait(),
      errc::timeout));
  BOOST_TEST(load.layers_done() == 0U);
  gpus->hold(callers->handle(), false);
  BOOST_TEST(must(load.wait()) == 4U);
  BOOST_TEST(gpus->count().launches == before + 1 + layers);
  BOOST_CHECK((left_at_each_layer == std::vector<std::size_t>{2, 1, 0}));
  BOOST_CHECK(node.reports(R"("leases":0)"));
}

BOOST_FIXTURE_TEST_CASE(a_worker_serves_and_closes_while_the_driver_is_still_pinning, gpu_engines,
                        TOWPATH_ON_THE_DOUBLE) {
  gpus->hold_pins(true);
  must(start({writer.device}).transfer({"device", "", keys(1), from}).wait());
  BOOST_CHECK(eventually([&] { return gpus->count().pins == 1; }));
  BOOST_TEST(load() == 4U);
  BOOST_CHECK(reader.fetched(into) == writer.contents(from));
  BOOST_TEST(gpus->count().pinned_bytes == 0U);
  gpus->hold_pins(false);
}

BOOST_AUTO_TEST_CASE(the_benchmark_keeps_multiplying_for_as_long_as_blocks_move) {
  const gpu_engines both;
  auto worker = both.start({both.writer.device});
  auto& hardware = both.way->hardware();
  const auto matrices = must(hardware.allocate(4096));
  const gpu::matrix_product product{
      matrices.start, matrices.start, matrices.start + 2048, 16, 16, 16};
  token_id trips = 0;
  const auto transfers = [&]() -> status {
    const auto keys = both.keys(++trips, 1);
    const auto before = both.gpus ? both.gpus->count().products : 0;
    TOWPATH_CHECK(worker.transfer({"device", "", keys, {0}}).wait());
    TOWPATH_CHECK(worker.transfer({"", "device", keys, {}, {1}}).wait());
    // The first row has ten trials.
    if (both.gpus && trips <= 10 &&
        !eventually([&] { return both.gpus->count().products > before; }))
      return fail(errc::internal, "the products have stopped");
    return {};
  };
  const auto rows = must(cli::measure_interference(hardware, product, transfers, 1000));
  BOOST_TEST(trips == 30U);
  BOOST_TEST(rows.at(0).name == "kv.cuda.interference");
  for (const auto& row : rows)
    BOOST_TEST((row.value > 0 && row.baseline_value > 0 && std::isfinite(row.ratio)));
  const auto broken = []() -> status { return fail(errc::io, "the node has gone"); };
  BOOST_CHECK(fails(cli::measure_interference(hardware, product, broken, 1000), errc::io, "gone"));
  BOOST_CHECK(!both.gpus || both.gpus->count().queued == 0);
}

BOOST_AUTO_TEST_CASE(gds_keeps_its_files_and_its_registered_buffer_between_loads,
                     TOWPATH_ON_THE_DOUBLE) {
  const gpu_engines both{"gds_mt"};
  both.store_and_evict();
  const auto of_the_node = both.gpus->count().files_opened;
  for (int load = 0; load < 3; ++load)
    BOOST_TEST(both.load() == 4U);
  const auto counted = both.gpus->count();
  BOOST_TEST(counted.direct_bytes == 12 * both.model.block_bytes());
  BOOST_TEST(counted.unregistered_bytes == 0U);
  BOOST_TEST(counted.files_opened == of_the_node + 1);
  BOOST_TEST(counted.file_buffers == 1U);
}

BOOST_FIXTURE_TEST_CASE(a_kept_file_that_was_replaced_or_removed_is_not_read, with_gpu,
                        TOWPATH_ON_THE_DOUBLE) {
  const temporary_folder folder;
  const auto path = folder.path() + "/pool";
  const auto page = must(way->hardware().allocate_pinned(4096));
  const std::span into{gpu::pointer_to(page.start), 4096};
  for (const char letter : {'a', 'b'}) {
    std::ofstream{path} << std::string(4096, letter);
    BOOST_TEST(must(kv::disk::open_kept_file(*way, path))->read(into, 0) == 4096);
    BOOST_TEST(static_cast<char>(into[0]) == letter);
    ::unlink(path.c_str());
  }
  BOOST_CHECK(fails(kv::disk::open_kept_file(*way, path), errc::io, "cannot open"));
}

BOOST_AUTO_TEST_CASE(gds_reads_from_the_files_into_the_gpu) {
  for (const auto* io : {"gds", "gds_mt"}) {
    const gpu_engines both{io};
    both.store_and_evict();
    auto worker = both.start({both.reader.host, both.reader.device});
    BOOST_TEST(must(worker.cache().lookup(both.keys(1))) == 4U);
    // This brings the first block up, so that the load has a round in memory and one in the files.
    BOOST_TEST(must(worker.transfer({"", "host", both.keys(1, 1), {}, {3}}).wait()) == 1U);
    BOOST_CHECK(both.reader.contents({3}) == both.writer.contents({both.from[0]}));
    BOOST_TEST(both.load() == 4U);
    BOOST_CHECK(both.reader.fetched(both.into) == both.writer.contents(both.from));
    BOOST_TEST(must(worker.transfer({"memory", "memory", both.keys(1)}).wait()) == 1U);
    const auto bounced = stand_in_count("bounced cuFile read");
    BOOST_TEST(both.load() == 4U);
    BOOST_CHECK(stand_in_count("bounced cuFile read") == bounced);
    BOOST_CHECK(!both.gpus || both.gpus->count().direct_bytes == 6 * both.model.block_bytes());
  }
}

BOOST_AUTO_TEST_CASE(a_client_that_cannot_read_the_files_loads_through_the_node,
                     TOWPATH_ON_THE_DOUBLE) {
  const gpu_engines both{"gds"};
  both.store_and_evict();
  both.gpus->set({.can_read_files = false});
  BOOST_TEST(both.load() == 4U);
  BOOST_CHECK(both.reader.fetched(both.into) == both.writer.contents(both.from));
}

BOOST_AUTO_TEST_CASE(a_block_that_is_damaged_in_its_file_is_a_miss) {
  const gpu_engines both{"gds"};
  both.store_and_evict();
  std::fstream file{both.folder.path() + "/towpath-0.pool", std::ios::in | std::ios::out};
  std::string image{std::istreambuf_iterator{file}, {}};
  const auto third = both.writer.contents({both.from[2]});
  const std::string_view start{reinterpret_cast<const char*>(third.data()), 64};
  for (auto at = image.find(start); at != std::string::npos; at = image.find(start, at + 1))
    file.seekp(static_cast<std::streamoff>(at)).put(static_cast<char>(~start[0])).flush();
  BOOST_TEST(both.load() == 2U);
  BOOST_CHECK(both.reader.fetched({1, 7}) == both.writer.contents({6, 4}));
  BOOST_TEST(must(both.start({both.reader.host}).cache().lookup(both.keys(1))) == 2U);
}

BOOST_AUTO_TEST_CASE(what_gds_wrote_opens_as_a_plain_disk_tier) {
  gpu_engines both{"gds"};
  must(both.start({both.writer.device})
           .transfer({"device", "disk", both.keys(1), both.from})
           .wait());
  both.node.node = nullptr;
  both.node = served{{{both.folder.path()}, 8 << 20}};
  BOOST_TEST(both.load() == 4U);
  BOOST_CHECK(both.reader.fetched(both.into) == both.writer.contents(both.from));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
