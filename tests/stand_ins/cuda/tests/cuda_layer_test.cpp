// What core/gpu/cuda/ owes to an engine that shares its process, and what the double cannot show.

#include "fixtures.hpp"

#include <support/gpus.hpp>

#include <towpath/core/strided_copy.hpp>

#include <numeric>

namespace towpath::test {
namespace {

struct beside_an_engine : engine_calls {
  static tensor_view words_at(gpu::address start, std::int64_t count, int gpu = 0) {
    return tensor_view::contiguous(gpu::pointer_to(start), dtype::u32, {count},
                                   {device_kind::cuda, gpu});
  }

  /// Whether words that are copied to `there`, and back from `back`, arrive.
  static bool go_round(const tensor_view& there, const std::optional<tensor_view>& back = {}) {
    std::vector<std::uint32_t> sent(there.bytes() / 4);
    auto got = sent;
    std::iota(sent.begin(), sent.end(), 1);
    must(strided_copy(there, tensor_view::contiguous(sent.data(), dtype::u32, there.shape)));
    if (back)
      must(strided_copy(*back, there));
    must(strided_copy(tensor_view::contiguous(got.data(), dtype::u32, there.shape),
                      back.value_or(there)));
    return got == sent;
  }

  CUcontext context = enter(0);
  std::shared_ptr<gpu::port> way = must(gpu::open({device_kind::cuda}));
  gpu::device& hardware = way->hardware();
};

struct with_a_peer : exporter, beside_an_engine {};

} // namespace

BOOST_AUTO_TEST_SUITE(cuda_layer_test)

TOWPATH_PROCESS_CASE(a_machine_with_no_gpu_says_so, not_started) {
  ::setenv("CUDA_VISIBLE_DEVICES", "", 1); // NOLINT(concurrency-mt-unsafe)
  BOOST_CHECK(fails(gpu::open({device_kind::cuda}), errc::no_capable_backend, "no CUDA-capable"));
}

TOWPATH_PROCESS_CASE(a_driver_that_is_older_than_the_kernels_is_refused, not_started) {
  ::setenv("TOWPATH_TEST_CUDA_VERSION", "11080", 1); // NOLINT(concurrency-mt-unsafe)
  BOOST_CHECK(fails(gpu::open({device_kind::cuda}), errc::no_capable_backend, "is for CUDA 11"));
}

TOWPATH_PROCESS_CASE(each_gpu_is_described, beside_an_engine) {
  BOOST_TEST(hardware.compute_capability() == 90);
  BOOST_TEST(hardware.bus_id() == "0000:1a:00.0");
  BOOST_TEST(must(gpu::open({device_kind::cuda, 1}))->hardware().bus_id() == "0000:9b:00.0");
  BOOST_CHECK(fails(gpu::open({device_kind::cuda, 2}), errc::invalid_argument, "sees 2"));
}

TOWPATH_PROCESS_CASE(the_engines_context_and_capture_mode_stay_as_they_were, beside_an_engine) {
  const auto on_first = allocate();
  auto* second = enter(1);
  BOOST_CHECK(go_round(words_at(on_first, 1000)));
  CUcontext current = nullptr;
  for (auto* expected : {second, context, CUcontext{}}) {
    TOWPATH_SUCCEEDS(cuCtxGetCurrent(&current));
    BOOST_TEST(current == expected);
    if (current != nullptr)
      TOWPATH_SUCCEEDS(cuCtxPopCurrent(nullptr));
  }
  auto mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  TOWPATH_SUCCEEDS(cuThreadExchangeStreamCaptureMode(&mode));
  BOOST_TEST(mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

TOWPATH_PROCESS_CASE(a_tensor_goes_between_two_gpus, beside_an_engine) {
  const auto on_first = allocate(1 << 20);
  enter(1);
  const auto on_second = allocate(1 << 20);
  auto strided = words_at(on_second, 100'000, 1);
  BOOST_CHECK(go_round(words_at(on_first, 100'000), strided));
  strided.strides = {2};
  BOOST_CHECK(go_round(strided, words_at(on_first, 100'000)));
}

TOWPATH_PROCESS_CASE(memory_that_one_gpu_has_pinned_serves_the_other, beside_an_engine) {
  const auto registered = must(hardware.pin({map_pages(1), page}));
  const auto allocated = must(hardware.allocate_pinned(page));
  const auto queue = must(must(gpu::open({device_kind::cuda, 1}))->hardware().make_stream());
  *gpu::pointer_to(registered.start) = std::byte{7};
  must(queue->launch(word_copy(allocated.start, registered.start)));
  must(queue->drain());
  BOOST_CHECK(*gpu::pointer_to(allocated.start) == std::byte{7});
}

TOWPATH_PROCESS_CASE(a_graph_that_the_engine_is_capturing_is_not_spoiled, beside_an_engine) {
  auto tensor = words_at(allocate(), 1000);
  for (const auto flags : {CU_STREAM_NON_BLOCKING, CU_STREAM_DEFAULT}) {
    auto* captured = make_stream(flags);
    auto* idle = make_stream();
    TOWPATH_SUCCEEDS(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
    tensor.stream = gpu::address_of(idle);
    BOOST_CHECK(go_round(tensor));
    BOOST_CHECK(fails(way->after(gpu::address_of(captured)), errc::invalid_argument, "capturing"));
    if (flags == CU_STREAM_DEFAULT)
      BOOST_CHECK(fails(way->after(0), errc::invalid_argument, "capturing"));
    CUgraph graph = nullptr;
    TOWPATH_SUCCEEDS(cuStreamEndCapture(captured, &graph));
  }
}

TOWPATH_PROCESS_CASE(the_legacy_stream_is_waited_for_only_by_a_tensor_on_it, beside_an_engine) {
  auto tensor = words_at(allocate(), 1000);
  auto& released = hold(nullptr);
  tensor.stream = gpu::address_of(make_stream());
  BOOST_CHECK(go_round(tensor));
  const auto behind = must(way->after(0));
  int polls = 0;
  BOOST_CHECK(!behind.wait_until_ready([&] { return ++polls == 100; }));
  released = 1;
  must(behind.wait_until_ready({}));
}

TOWPATH_PROCESS_CASE(an_allocation_is_told_from_its_successor_and_other_memory, beside_an_engine) {
  const auto start = allocate(3 * page);
  const auto first = must(hardware.allocation_of(start + page));
  BOOST_TEST((first.start == start && first.size == 3 * page && !first.on_host));
  TOWPATH_SUCCEEDS(cuMemFree(start));
  BOOST_CHECK(fails(hardware.allocation_of(start), errc::not_found));
  BOOST_TEST(allocate(3 * page) == start);
  BOOST_TEST(must(hardware.allocation_of(start)).id != first.id);

  auto* pages = map_pages(2);
  const auto inside = gpu::address_of(pages + page);
  {
    const auto pinned = must(hardware.pin({pages, 2 * page}));
    const auto found = must(hardware.allocation_of(inside));
    BOOST_TEST((found.start == pinned.start && found.size == 2 * page && found.on_host));
  }
  BOOST_CHECK(fails(hardware.allocation_of(inside), errc::not_found));
}

TOWPATH_PROCESS_CASE(an_expandable_segment_is_copied_and_is_not_shared, beside_an_engine) {
  const auto start = map_segment();
  BOOST_CHECK(go_round(words_at(start + granule / 2, granule / 4)));
  const auto second = must(hardware.allocation_of(start + granule));
  BOOST_TEST((second.start == start + granule && second.size == granule));
  BOOST_CHECK(!hardware.share(start));
}

TOWPATH_PROCESS_CASE(a_dma_buf_covers_a_range_that_is_not_aligned, beside_an_engine) {
  const auto start = allocate(3 * page);
  BOOST_CHECK(go_round(words_at(start, 3 * page / 4)));
  const auto exported = must(hardware.export_dma_buffer(start + page + 40, page));
  std::array<std::uint32_t, page / 2> words{};
  BOOST_TEST(::read(exported.file.get(), &words, sizeof words) == 2 * page);
  BOOST_TEST(words.at(exported.offset / 4) == (page + 40) / 4 + 1);
}

TOWPATH_PROCESS_CASE(a_peers_memory_is_opened_on_either_gpu_and_closed, with_a_peer) {
  const auto key = std::as_bytes(std::span{&handle(), 1});
  for (const int index : {0, 1}) {
    const auto opened =
        must(must(gpu::open({device_kind::cuda, index}))->hardware().open_shared(key));
    BOOST_TEST(opened.size == page);
    std::uint32_t word = 0;
    must(strided_copy(tensor_view::contiguous(&word, dtype::u32, {1}),
                      words_at(opened.start, 1, index)));
    BOOST_TEST(word == 7U);
  }
  BOOST_TEST(free() == 0U);
  BOOST_CHECK(!hardware.open_shared(key));
  BOOST_CHECK(fails(hardware.open_shared(key.first(8)), errc::protocol));
}

TOWPATH_PROCESS_CASE(a_failed_call_is_an_error_and_the_next_one_works, beside_an_engine) {
  BOOST_CHECK(fails(hardware.allocate(std::size_t{1} << 40U), errc::out_of_memory, "GPU memory"));
  auto tensor = words_at(allocate(1 << 20), 1000);
  tensor.strides = {3};
  for (const auto* function : {"cuStreamCreateWithPriority", "cuMemHostAlloc", "cuEventCreate",
                               "cuEventRecord", "cuLaunchKernel"}) {
    BOOST_TEST_INFO_SCOPE(function);
    cuStandInFail(function, CUDA_ERROR_LAUNCH_FAILED, 1);
    BOOST_CHECK_THROW(go_round(tensor), std::runtime_error);
  }
  BOOST_CHECK(go_round(tensor));
  BOOST_TEST(cuStandInCount("cuEventCreate") == cuStandInCount("cuEventDestroy"));
}

TOWPATH_PROCESS_CASE(a_long_wait_sleeps_on_an_event, beside_an_engine) {
  const auto queue = must(hardware.make_stream());
  for (const std::uint64_t waits : {1, 2}) {
    auto& gate = hold(reinterpret_cast<CUstream>(gpu::pointer_to(queue->handle())));
    bool slept = false;
    std::thread opener{[&] {
      slept = eventually([&] { return cuStandInCount("begun event wait") == waits; });
      std::atomic_ref{gate} = 1;
    }};
    BOOST_CHECK(waits == 1 ? queue->drain() : must(queue->record())->wait());
    opener.join();
    BOOST_TEST(slept);
  }
  BOOST_TEST(cuStandInCount("spinning event") == 0U);
}

TOWPATH_PROCESS_CASE(a_stream_of_low_priority_has_the_engines, beside_an_engine) {
  must(hardware.make_stream(gpu::priority::low));
  BOOST_TEST(cuStandInCount("urgent stream") == 0U);
  must(hardware.make_stream(gpu::priority::high));
  BOOST_TEST(cuStandInCount("urgent stream") == 1U);
}

TOWPATH_PROCESS_CASE(a_forked_child_is_told_why_and_its_parent_goes_on, beside_an_engine) {
  const auto tensor = words_at(allocate(), 1000);
  auto kept = must(hardware.allocate(page));
  BOOST_CHECK(go_round(tensor));
  const auto child = start_child([&] {
    BOOST_CHECK(
        fails(strided_copy(words_at(kept.start, 1000), tensor), errc::no_capable_backend, "fork"));
    BOOST_CHECK(fails(gpu::open({device_kind::cuda, 1}), errc::no_capable_backend, "fork"));
    BOOST_CHECK(fails(hardware.allocate(page), errc::no_capable_backend, "fork"));
    kept = {};
  });
  BOOST_TEST(status_of(child) == 0);
  BOOST_CHECK(go_round(tensor, words_at(kept.start, 1000)));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
