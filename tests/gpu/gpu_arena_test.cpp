// An arena is pinned in the background, and transfers are staged until it is.

#include <support/gpu_blocks.hpp>

#include <towpath/core/os/resources.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/arena.hpp>

#include <future>
#include <set>

#include <sys/wait.h>

namespace towpath::test {
namespace {

/// It takes only the memory that is touched.
std::shared_ptr<arena> sparse_arena(std::uint64_t size) {
  constexpr auto sparse = shared_file::mode::sparse_owner_writes;
  return std::make_shared<arena>(incarnation{}, must(shared_file::create("arena", size, sparse)),
                                 must(shared_file::create("guards", 8, sparse)));
}

struct arena_and_gpu : with_gpu {
  arena_and_gpu() = default;
  arena_and_gpu(const arena_and_gpu&) = delete;
  arena_and_gpu& operator=(const arena_and_gpu&) = delete;

  ~arena_and_gpu() {
    if (gpus)
      gpus->hold_pins(false);
  }

  /// Stores the blocks at these offsets, and loads them back by layer.
  void round_trip(const arena& memory, gpu_blocks& blocks,
                  const std::vector<std::uint64_t>& offsets,
                  const std::function<bool()>& stopped = {}) const {
    transfer_request request{.direction = transfer_direction::write,
                             .layout = std::make_shared<packed_layout>(blocks.on_gpu),
                             .pages = blocks.pages,
                             .kernels = must(select_copy_kernels()),
                             .gpu = {way}};
    for (const auto offset : offsets) {
      request.remote.locations.push_back({.extents = 1});
      request.remote.extents.push_back(arena::extent_at(offset, blocks.on_gpu.record_bytes));
    }
    const auto stored = must(memory.transfer(request, stopped));
    blocks.overwrite(*way, 2);
    request.direction = transfer_direction::read;
    request.stage_ends = blocks.layer_ends;
    std::vector<std::uint32_t> reported;
    request.on_stage = [&](std::size_t stage) { reported.push_back(blocks.layer_ends.at(stage)); };
    const auto loaded = must(memory.transfer(request, {}));
    BOOST_CHECK(reported == blocks.layer_ends);
    BOOST_CHECK(loaded.current == offsets.size() && loaded.checksums == stored.checksums);
    BOOST_CHECK(blocks.has_first_bytes());
  }

  /// Asks the driver, since `arena::pin` would start what it is asked about.
  std::uint64_t pinned_segments(const arena& memory) const {
    std::uint64_t count = 0;
    for (std::uint64_t at = 0; at < memory.bytes().size(); at += arena::segment_bytes)
      count += way->hardware().allocation_of(gpu::address_of(memory.bytes().data() + at)) ? 1 : 0;
    return count;
  }
};

std::uint64_t failed_pins() {
  const auto all = noted_warnings();
  const auto found = std::ranges::find(all, "pinning_failed", &warning::kind);
  return found == all.end() ? 0 : found->count;
}

} // namespace

BOOST_FIXTURE_TEST_SUITE(gpu_arena_test, arena_and_gpu)

BOOST_AUTO_TEST_CASE(the_first_use_of_a_50_gib_arena_does_not_wait_for_it_to_be_pinned) {
  // Without a real GPU the arena is smaller, and the double's driver is as slow as can be.
  const bool is_real = !gpus && !wants_stand_in();
  const std::uint32_t segments = is_real ? 50 : gpus ? 3 : 1;
  const auto size = segments * arena::segment_bytes;
  const auto memory = is_real ? must(arena::create(size, 1, {})) : sparse_arena(size);
  gpu_blocks blocks{*way, {.blocks = segments, .layers = 8}};
  std::vector<std::uint64_t> offsets;
  for (std::uint64_t at = 0; at < size; at += arena::segment_bytes)
    offsets.push_back(at);
  if (gpus)
    gpus->hold_pins(true);
  round_trip(*memory, blocks, offsets);
  BOOST_TEST((wants_stand_in() || pinned_segments(*memory) < segments));
  if (gpus)
    gpus->hold_pins(false);
  for (const auto offset : offsets) {
    BOOST_REQUIRE(eventually([&] { return memory->pin(*way, offset); }));
    if (offset == size / 2 / gib * gib)
      round_trip(*memory, blocks, offsets);
  }
  round_trip(*memory, blocks, offsets);
  BOOST_TEST(pinned_segments(*memory) == segments);
  BOOST_TEST((!gpus || gpus->count().pins == segments));
}

BOOST_AUTO_TEST_CASE(what_was_asked_for_is_pinned_first_and_the_rest_unasked,
                     TOWPATH_ON_THE_DOUBLE) {
  auto memory = sparse_arena(2 * gib + mib);
  BOOST_TEST(!memory->pin(*way, 2 * gib));
  BOOST_REQUIRE(eventually([&] { return gpus->count().pinned_bytes != 0; }));
  BOOST_TEST(gpus->count().pinned_bytes % gib == mib);
  BOOST_REQUIRE(eventually([&] { return pinned_segments(*memory) == 3; }));
  memory = nullptr;
  BOOST_CHECK(eventually([&] { return gpus->count().pinned_bytes == 0; }));
}

BOOST_AUTO_TEST_CASE(a_pinned_segment_is_used_while_the_driver_pins_another,
                     TOWPATH_ON_THE_DOUBLE) {
  const auto memory = sparse_arena(64 * gib);
  gpu_blocks blocks{*way, {.blocks = 2, .layers = 8}};
  BOOST_REQUIRE(eventually([&] { return memory->pin(*way, 0); }));
  gpus->hold_pins(true);
  BOOST_REQUIRE(eventually([&] { return gpus->count().pins > pinned_segments(*memory); }));
  round_trip(*memory, blocks, {0, mib});
  BOOST_TEST(!memory->pin(*way, 63 * gib));
}

BOOST_AUTO_TEST_CASE(no_copy_goes_from_one_segment_into_the_next, TOWPATH_ON_THE_DOUBLE) {
  const auto memory = sparse_arena(2 * gib);
  BOOST_REQUIRE(eventually([&] { return memory->pin(*way, 0) && memory->pin(*way, gib); }));
  gpu_blocks blocks{*way, {.blocks = 8, .layers = 8}};
  // First the segments meet between two records, and then inside one.
  for (const auto first : {gib - 2 * mib, gib - 2 * mib + 100 * kib}) {
    std::vector<std::uint64_t> offsets;
    while (offsets.size() < 8)
      offsets.push_back(first + offsets.size() * 512 * kib);
    round_trip(*memory, blocks, offsets);
  }
  BOOST_TEST(gpus->count().kernel_bus_bytes == 0U);
}

BOOST_AUTO_TEST_CASE(a_failure_is_counted_and_tried_again_after_a_pause, TOWPATH_ON_THE_DOUBLE) {
  const auto memory = sparse_arena(mib);
  gpu_blocks blocks{*way, {.blocks = 1, .layers = 2}};
  const auto before = failed_pins();
  gpus->set({.can_pin = false});
  round_trip(*memory, blocks, {0});
  std::uint64_t asked = 0;
  BOOST_REQUIRE(
      eventually([&] { return ++asked, memory->pin(*way, 0) || failed_pins() >= before + 2; }));
  gpus->set({});
  BOOST_REQUIRE(eventually([&] { return ++asked, memory->pin(*way, 0); }));
  BOOST_TEST(gpus->count().pins == failed_pins() - before + 1);
  BOOST_TEST(gpus->count().pins < asked / 2);
  round_trip(*memory, blocks, {0});
}

BOOST_AUTO_TEST_CASE(a_large_staged_transfer_runs_on_two_threads_at_once, TOWPATH_ON_THE_DOUBLE) {
  gpus->hold_pins(true);
  const auto memory = sparse_arena(gib);
  gpu_blocks blocks{*way, {.blocks = 5, .layers = 32}};
  std::mutex mutex;
  std::set<std::thread::id> threads;
  const auto have_met = [&] {
    const std::lock_guard lock{mutex};
    threads.insert(std::this_thread::get_id());
    return threads.size() >= std::min(usable_cores(), 2U);
  };
  // The transfer stops, and so fails, unless a second thread comes while the first is in it.
  round_trip(*memory, blocks, {8 * mib, 0, 2 * mib, 20 * mib, 4 * mib},
             [&] { return !eventually(have_met); });
}

BOOST_AUTO_TEST_CASE(neither_a_fork_nor_a_close_waits_for_the_driver, TOWPATH_ON_THE_DOUBLE) {
  auto memory = sparse_arena(2 * gib);
  gpus->hold_pins(true);
  BOOST_TEST(!memory->pin(*way, 0));
  BOOST_REQUIRE(eventually([&] { return gpus->count().pins == 1; }));
  const auto child = ::fork();
  if (child == 0) {
    const bool pinned = memory->pin(*way, gib);
    memory = nullptr;
    ::_exit(pinned ? 1 : 0);
  }
  int ended = -1;
  BOOST_TEST((::waitpid(child, &ended, 0) == child && ended == 0));

  // The memory stays mapped for as long as the driver is at it.
  auto* start = memory->bytes().data();
  memory = nullptr;
  *start = std::byte{1};
  gpus->hold_pins(false);
  std::promise<void> released;
  BOOST_REQUIRE(gpu::run_in_background({}, [&] { released.set_value(); }));
  released.get_future().wait();
  BOOST_TEST(gpus->count().pinned_bytes == 0U);
  BOOST_TEST(gpus->count().pins == 1U);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
