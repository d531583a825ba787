// What each of a relay's paths does with a GPU, mostly as counted by the double.

#include <support/gpu_stages.hpp>

#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/os/mapping.hpp>
#include <towpath/core/strided_copy.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/cuda/loan_table.hpp>
#include <towpath/transports/forwarding_transport.hpp>
#include <towpath/transports/shm/shm_transport.hpp>
#include <towpath/transports/staging.hpp>

#include <cstring>

namespace towpath::test {
namespace {

struct over_cuda : gpu_stages {
  over_cuda() : gpu_stages("cuda") {}

  std::size_t open_mappings() const {
    const auto counted = gpus->count();
    return counted.shares_opened - counted.shares_closed;
  }

  /// Hands over a tensor that only the relay keeps alive.
  std::weak_ptr<gpu_numbers> give_away(std::size_t size, std::uint32_t first) const {
    auto source = std::make_shared<gpu_numbers>(*way, size, first);
    gpu_numbers got{*way, size};
    auto put = sender->put_async({source->view()}, {.keep_alive = source});
    must(get(put, got.view()));
    must(put.wait_for_completion());
    BOOST_CHECK(got.fetched() == source->here);
    return source;
  }
};

struct over_nccl : gpu_stages {
  over_nccl() : gpu_stages("nccl") {}
};

struct over_shm : gpu_stages {
  over_shm() : gpu_stages("shm") {}

  /// After its pool, each arena has the relay's slots.
  bool has_pinned(std::size_t pool_mib, std::size_t arenas) const {
    constexpr auto slots = 3 * one_mib + one_mib / 16;
    return eventually(
        [&] { return gpus->count().pinned_bytes == pool_mib * one_mib + arenas * slots; });
  }
};

/// Clears the pinned buffers of the lanes that the next copies will take.
class watched_buffers {
public:
  explicit watched_buffers(gpu::port& way) {
    std::vector<std::shared_ptr<gpu::lane>> lanes;
    for (auto& each : buffers_) {
      const auto start = must(lanes.emplace_back(must(way.take_lane()))->staging.of_size(size));
      each = gpu::pointer_to(start);
      std::memset(each, 0, size);
    }
  }

  bool are_unused() const {
    return std::ranges::all_of(buffers_, [](const std::byte* each) {
      return std::count(each, each + size, std::byte{}) == std::ptrdiff_t{size};
    });
  }

private:
  static constexpr auto size = 2 * gpu::staged_piece_bytes;

  std::array<std::byte*, 4> buffers_{};
};

tensor_view transposed(const tensor_view& flat) {
  return must(
      tensor_view::contiguous(flat.data, flat.type, {flat.elements() / 1024, 1024}, flat.device)
          .transpose(0, 1));
}

bool says(const std::string& text, std::string_view words) {
  return text.find(words) != std::string::npos;
}

std::uint64_t times_noted(std::string_view words) {
  std::uint64_t count = 0;
  for (const auto& each : noted_warnings())
    count += each.kind == "relay_staging" && says(each.message, words) ? each.count : 0;
  return count;
}

/// The cuda transport, whose next `failures` pulls from a GPU fail with `code`.
struct unlucky_transport final : forwarding_transport {
  static inline std::atomic<int> failures{0};
  static inline std::atomic<errc> code{};

  explicit unlucky_transport(std::shared_ptr<transport> cuda)
      : forwarding_transport("unlucky", std::move(cuda)) {}

  status pull_from_gpu(channel_id channel, const pull_request& request,
                       const std::function<bool()>& stopped) override {
    return failures-- > 0 ? error{code, "the memory does not open"}
                          : forwarding_transport::pull_from_gpu(channel, request, stopped);
  }
};

struct unlucky_stages : gpu_stages {
  static std::string registered() {
    must(register_transport(
        "unlucky", [](const transport_config& config) -> result<std::shared_ptr<transport>> {
          return std::make_shared<unlucky_transport>(must(make_transport("cuda", config)));
        }));
    return "unlucky";
  }

  unlucky_stages() : gpu_stages(registered()) {}

  static void fail_pulls(int count, errc code) {
    unlucky_transport::failures = count;
    unlucky_transport::code = code;
  }
};

} // namespace

BOOST_AUTO_TEST_SUITE(gpu_path_test)

BOOST_FIXTURE_TEST_CASE(pinned_tensors_are_the_ends_of_a_copy, with_gpu, TOWPATH_ON_THE_DOUBLE) {
  gpu_numbers source{*way, 9 * one_mib, 5};
  gpu_numbers got{*way, 9 * one_mib};
  const auto pinned = must(way->hardware().allocate_pinned(9 * one_mib));
  auto between = source.here.view();
  between.data = gpu::pointer_to(pinned.start);
  const auto before = gpus->count();
  const watched_buffers buffers{*way};
  must(strided_copy(between, source.view()));
  must(strided_copy(got.view(), between));
  BOOST_TEST(gpus->count().copies - before.copies == 2U);
  BOOST_CHECK(got.fetched() == source.here && buffers.are_unused());
  must(strided_copy(got.view(), source.here.view()));
  BOOST_CHECK(!buffers.are_unused());
}

BOOST_FIXTURE_TEST_CASE(a_copy_is_cut_where_one_pinning_ends, with_gpu) {
  const auto pages = must(mapping::anonymous(3 * one_mib));
  const auto first = must(way->hardware().pin({pages.data(), one_mib}));
  const auto second = must(way->hardware().pin({pages.data() + one_mib, one_mib}));
  gpu_numbers source{*way, 3 * one_mib - 8, 5};
  // The second time, an element lies across the first boundary.
  for (const int skipped : {4, 2}) {
    gpu_numbers got{*way, 3 * one_mib - 8};
    auto between = source.here.view();
    between.data = pages.data() + skipped;
    must(strided_copy(between, source.view()));
    must(strided_copy(got.view(), between));
    BOOST_CHECK(got.fetched() == source.here);
  }
}

BOOST_FIXTURE_TEST_CASE(the_next_pieces_are_queued_before_one_is_reported, with_gpu,
                        TOWPATH_ON_THE_DOUBLE) {
  gpu_numbers source{*way, 24 * one_mib, 5};
  const auto pinned = must(way->hardware().allocate_pinned(24 * one_mib));
  auto into = source.here.view();
  into.data = gpu::pointer_to(pinned.start);
  std::vector<std::size_t> queued;
  gpu::bus_copier copier{*way, must(select_copy_kernels()), {}, [&](std::uint64_t position) {
                           BOOST_CHECK(
                               std::memcmp(into.data, source.here.values.data(), position) == 0);
                           queued.push_back(gpus->count().queued);
                         }};
  must(copier.finish(copier.add(into, source.view(), {0, into.bytes()})));
  BOOST_TEST(queued == (std::vector<std::size_t>{3, 3, 3, 2, 1, 0}),
             boost::test_tools::per_element());
}

BOOST_FIXTURE_TEST_CASE(the_senders_pool_is_the_end_of_both_copies, over_shm,
                        TOWPATH_ON_THE_DOUBLE) {
  gpu_numbers source{*way, 12 * one_mib, 5};
  gpu_numbers got{*way, 12 * one_mib};
  // Each has pinned its own pool, and the receiver's first get has it pin the sender's too.
  BOOST_REQUIRE(has_pinned(32, 2));
  hand_over(100'000);
  BOOST_REQUIRE(has_pinned(48, 3));
  const auto before = gpus->count().copied_bytes;
  const watched_buffers buffers{*way};
  auto put = sender->put_async({source.view()}, {});
  must(get(put, got.view()));
  BOOST_TEST(gpus->count().copied_bytes - before == 24 * one_mib);
  BOOST_CHECK(got.fetched() == source.here && buffers.are_unused());
}

BOOST_FIXTURE_TEST_CASE(no_kernel_crosses_the_bus_for_strided_tensors, over_shm,
                        TOWPATH_ON_THE_DOUBLE) {
  for (const bool can_pin : {true, false}) {
    gpus->set({.can_pin = can_pin});
    sender = stage("shm", 0);
    BOOST_REQUIRE(can_pin ? has_pinned(32, 2) : has_pinned(16, 1));
    gpu_numbers source{*way, 5 * one_mib, 5};
    gpu_numbers got{*way, 5 * one_mib};
    auto put = sender->put_async({transposed(source.view())}, {});
    must(get(put, transposed(got.view())));
    BOOST_CHECK(got.fetched() == source.here);
  }
  BOOST_TEST(gpus->count().launches >= 8U);
  BOOST_TEST(gpus->count().kernel_bus_bytes == 0U);
}

BOOST_FIXTURE_TEST_CASE(a_receiver_reads_behind_the_copy, over_shm, TOWPATH_ON_THE_DOUBLE) {
  sender = stage("shm", 0, 32);
  BOOST_REQUIRE(has_pinned(48, 2));
  gpu_numbers source{*way, 32 * one_mib, 1};
  numbers got{32 * one_mib};
  // The sender gets this lane. Its stream stalls after the four pieces that are queued at first.
  const auto stream = must(way->take_lane())->queue->handle();
  gpus->hold(stream, true);
  auto put = sender->put_async({source.view()}, {});
  auto getting = receiver->get_async(put.metadata(), {got.view()}, {});
  BOOST_CHECK(eventually([this] { return gpus->count().queued == 4; }));
  std::atomic<bool> goes_on{false};
  must(gpus->enqueue(stream, [&goes_on] { return goes_on.load(); }));
  gpus->hold(stream, false);
  const std::atomic_ref middle{got.values[got.values.size() / 2 - 1]};
  BOOST_CHECK(eventually([&middle] { return middle != 0; }));
  BOOST_TEST(got.values.back() == 0U);
  goes_on = true;
  must(getting.wait_for_completion());
  BOOST_CHECK(got == source.here);
}

BOOST_FIXTURE_TEST_CASE(a_kept_tensor_is_opened_once_and_dropped_only_after_its_closing, over_cuda,
                        TOWPATH_ON_THE_DOUBLE) {
  // More than the pool, so it cannot have been staged.
  gpu_numbers source{*way, 20 * one_mib, 5};
  gpu_numbers got{*way, 20 * one_mib};
  const auto open_when_dropped = std::make_shared<std::atomic<int>>(-1);
  {
    const std::shared_ptr<void> owner{nullptr, [open_when_dropped, all = gpus](void*) {
                                        *open_when_dropped =
                                            all->count().shares_closed == 0 ? 1 : 0;
                                      }};
    for (int round = 0; round < 3; ++round) {
      auto put = sender->put_async({source.view()}, {.keep_alive = owner});
      must(get(put, got.view()));
      must(put.wait_for_completion());
    }
  }
  BOOST_CHECK(got.fetched() == source.here);
  BOOST_TEST(gpus->count().shares_opened == 1U);
  BOOST_CHECK(eventually([&] { return *open_when_dropped == 0; }));
}

BOOST_FIXTURE_TEST_CASE(a_put_with_no_owner_ends_only_once_its_memory_is_closed, over_cuda,
                        TOWPATH_ON_THE_DOUBLE) {
  for (std::size_t round = 1; round <= 20; ++round) {
    BOOST_TEST(hand_over(100'000) == "");
    BOOST_TEST(gpus->count().shares_opened == round);
    BOOST_TEST(open_mappings() == 0U);
  }
}

BOOST_FIXTURE_TEST_CASE(kept_tensors_are_bounded_by_the_pool_and_the_newest, over_cuda,
                        TOWPATH_ON_THE_DOUBLE) {
  std::vector<std::weak_ptr<gpu_numbers>> given;
  const auto kept = [&given] {
    return std::ranges::count_if(given, [](const auto& each) { return !each.expired(); });
  };
  for (std::uint32_t round = 1; round <= 8; ++round) {
    given.push_back(give_away(7 * one_mib, round));
    BOOST_REQUIRE(eventually([&] { return kept() <= 3 && open_mappings() <= 3; }));
    BOOST_REQUIRE(round < 4 || (given[round - 4].expired() && !given.back().expired()));
  }
}

BOOST_FIXTURE_TEST_CASE(either_side_that_closes_ends_the_loans, over_cuda, TOWPATH_ON_THE_DOUBLE) {
  auto given = give_away(100'000, 1);
  receiver = nullptr;
  BOOST_TEST(open_mappings() == 0U);
  BOOST_CHECK(eventually([&given] { return given.expired(); }));
  receiver = stage("cuda", 1);
  given = give_away(100'000, 2);
  sender->close({});
  BOOST_CHECK(given.expired() && open_mappings() == 0);
}

BOOST_FIXTURE_TEST_CASE(a_get_that_outlasts_its_put_opens_nothing, over_cuda,
                        TOWPATH_ON_THE_DOUBLE) {
  hand_over(100'000);
  gpu_numbers source{*way, 100'000, 5};
  gpu_numbers got{*way, 100'000};
  const auto callers = must(way->hardware().make_stream());
  gpus->hold(callers->handle(), true);
  got.there.update_on(*callers);
  auto into = got.view();
  into.stream = callers->handle();
  auto put = sender->put_async({source.view()}, {});
  auto getting = receiver->get_async(put.metadata(), {into}, {});
  BOOST_CHECK(fails(put.wait_for_completion(100ms), errc::timeout));
  // The recall is ahead of this put's frames.
  hand_over(100'000);
  gpus->hold(callers->handle(), false);
  BOOST_CHECK(fails(getting.wait_for_completion(), errc::stale_handle));
  BOOST_TEST(gpus->count().shares_opened == 2U);
}

BOOST_FIXTURE_TEST_CASE(a_receiver_that_answers_no_recall_is_lent_nothing, with_gpu) {
  // One of the first release sends no hello.
  const auto loans = std::make_shared<cuda::loan_table>(must(shm::make_shm_transport({})), 1s, 0);
  exposure exposed;
  BOOST_CHECK(fails(loans->lend({}, {}, exposed), errc::not_implemented, "first release"));
}

BOOST_FIXTURE_TEST_CASE(memory_that_cannot_be_shared_is_staged_with_the_reason, over_cuda,
                        TOWPATH_ON_THE_DOUBLE) {
  gpus->set({.can_pin = false, .can_share = false});
  sender = stage("cuda", 0);
  const auto before = times_noted("expandable_segments");
  BOOST_TEST(says(hand_over(5 * one_mib), "expandable_segments"));
  BOOST_TEST(says(hand_over(4), "this memory cannot be shared"));
  BOOST_TEST(times_noted("expandable_segments") - before == 2U);
  BOOST_TEST(sender->stats().staging_fallbacks == 2U);
  gpu_numbers large{*way, 20 * one_mib};
  BOOST_CHECK(fails(get(sender->put_async({large.view()}, {}), large.here.view()),
                    errc::out_of_memory, "expandable_segments"));
  BOOST_TEST(gpus->count().shares_opened == 0U);
  gpus->set({});
  BOOST_TEST(hand_over(100'000) == "");
}

BOOST_FIXTURE_TEST_CASE(only_a_lasting_failure_to_open_makes_staging_permanent, unlucky_stages,
                        TOWPATH_ON_THE_DOUBLE) {
  fail_pulls(1, stage_this_time);
  BOOST_TEST(hand_over(100'000) == "the sender stages: the memory does not open");
  BOOST_TEST(hand_over(100'000) == "");
  // The pool cannot hold this one, so it is tried in place again.
  fail_pulls(2, stage_this_time);
  BOOST_TEST(hand_over(20 * one_mib) == "");
  fail_pulls(100, stage_this_time);
  gpu_numbers large{*way, 20 * one_mib};
  BOOST_CHECK(fails(get(sender->put_async({large.view()}, {}), large.here.view()),
                    errc::out_of_memory, "does not open, and the put does not fit"));
  fail_pulls(1, errc::not_implemented);
  for (int round = 0; round < 2; ++round)
    BOOST_TEST(says(hand_over(100'000), "does not open"));
  BOOST_TEST(times_noted("does not open") == 3U);
}

BOOST_FIXTURE_TEST_CASE(host_memory_that_cannot_be_read_leaves_a_gpus_direct, over_cuda,
                        TOWPATH_ON_THE_DOUBLE) {
  receiver = must(create_relay("cuda", {.slot_size_mb = 1,
                                        .device = {device_kind::cuda},
                                        .credentials = test_credentials(),
                                        .read_peer_memory = false}));
  gpu_numbers both{*way, 100'000, 5};
  gpu_numbers got{*way, 100'000};
  for (const auto& into : {got.here.view(), got.view()}) {
    const auto put = sender->put_async({both.here.view()}, {});
    must(get(put, into));
    BOOST_TEST(says(why_staged(put), "cannot be read from here"));
  }
  BOOST_TEST(hand_over(100'000) == "");
}

BOOST_FIXTURE_TEST_CASE(nccl_carries_a_large_tensor_in_pieces, over_nccl, TOWPATH_ON_THE_DOUBLE) {
  BOOST_TEST(hand_over(70 * one_mib) == "");
  BOOST_TEST(gpus->count().sends == 3U);
}

BOOST_FIXTURE_TEST_CASE(gpus_that_nccl_cannot_connect_fall_back_with_the_reason, over_nccl,
                        TOWPATH_ON_THE_DOUBLE) {
  gpus->set({.can_connect = false});
  BOOST_TEST(hand_over(100'000).find("NCCL cannot connect") != std::string::npos);
}

BOOST_FIXTURE_TEST_CASE(a_stuck_send_is_aborted_at_the_deadline_and_the_next_works, over_nccl,
                        TOWPATH_ON_THE_DOUBLE) {
  hand_over(100'000);
  gpu_numbers source{*way, 100'000, 5};
  gpu_numbers got{*way, 100'000};
  gpus->hold(0, true);
  auto put = sender->put_async({source.view()}, {});
  BOOST_CHECK(fails(get(put, got.view(), 500ms), errc::timeout));
  BOOST_CHECK(eventually([this] { return gpus->count().aborts == 2; }));
  gpus->hold(0, false);
  BOOST_TEST(hand_over(100'000) == "");
  BOOST_CHECK(got.fetched() == numbers{100'000});
}

BOOST_FIXTURE_TEST_CASE(a_sender_that_goes_aborts_the_receive, over_nccl, TOWPATH_ON_THE_DOUBLE) {
  gpu_numbers source{*way, 100'000, 5};
  gpu_numbers got{*way, 100'000};
  gpus->hold(0, true);
  auto put = sender->put_async({source.view()}, {});
  auto getting = receiver->get_async(put.metadata(), {got.view()}, {});
  BOOST_REQUIRE(eventually([this] { return gpus->count().queued == 2; }));
  sender->close({});
  BOOST_CHECK(fails(getting.wait_for_completion(), errc::peer_lost));
  BOOST_TEST(gpus->count().queued == 0U);
}

BOOST_AUTO_TEST_CASE(auto_takes_cuda_ipc_on_one_machine) {
  const gpu_stages automatic{"auto"};
  gpu_numbers source{*automatic.way, 400, 5};
  auto put = automatic.sender->put_async({source.view()}, {});
  must(automatic.get(put, source.here.view()));
  BOOST_TEST(must(automatic.receiver->explain(put.metadata())).transport == "cuda");
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
