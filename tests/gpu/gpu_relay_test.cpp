// Relays of tensors on a GPU, once for each way to carry them.

#include <support/gpu_stages.hpp>

#include <deque>

namespace towpath::test {

BOOST_FIXTURE_TEST_SUITE(gpu_relay_test, gpu_stages)

BOOST_AUTO_TEST_CASE(tensors_of_any_size_go_between_any_devices) {
  for (const std::size_t size : {0, 4, 40'000, 9'000'004})
    for (int sides = 0; sides < 6; ++sides) {
      gpu_numbers source{*way, size, 5};
      gpu_numbers got{*way, size};
      auto put = sender->put_async({sides % 3 == 0 ? source.here.view() : source.view()},
                                   {.stage = sides >= 3});
      must(get(put, sides % 3 == 1 ? got.here.view() : got.view()));
      must(put.wait_for_completion());
      BOOST_REQUIRE((sides % 3 == 1 ? got.here : got.fetched()) == source.here);
    }
  BOOST_CHECK(eventually([this] { return sender->stats().used_bytes == 0; }));
}

BOOST_AUTO_TEST_CASE(explain_says_why_a_tensor_was_staged) {
  const auto reason = hand_over(100'000);
  // A real driver neither shares memory with its own process, nor has two ranks on one GPU.
  const std::string_view expected = variant() == "cuda"   ? "open the sender's memory"
                                    : variant() == "nccl" ? "NCCL cannot connect"
                                                          : "cannot read the tensor's GPU";
  const bool is_direct =
      variant() == "rdma" || (gpus && (variant() == "cuda" || variant() == "nccl"));
  BOOST_TEST((is_direct ? reason.empty() : reason.find(expected) != std::string::npos), reason);
  BOOST_TEST(sender->stats().staging_fallbacks == (is_direct ? 0U : 1U));
}

BOOST_AUTO_TEST_CASE(gets_in_another_order_than_the_puts_get_their_own_bytes) {
  std::deque<gpu_numbers> sources;
  std::deque<gpu_numbers> results;
  std::vector<relay_operation> puts;
  std::vector<relay_operation> gets;
  const auto transposed = [](const tensor_view& flat) {
    return must(
        tensor_view::contiguous(flat.data, flat.type, {100, 200}, flat.device).transpose(0, 1));
  };
  for (std::uint32_t number = 1; number <= 8; ++number)
    puts.push_back(sender->put_async(
        {transposed(sources.emplace_back(*way, 80'000, number).view())}, {.dst_ranks = {1}}));
  for (auto put = puts.rbegin(); put != puts.rend(); ++put)
    gets.push_back(receiver->get_async(
        put->metadata(), {transposed(results.emplace_front(*way, 80'000).view())}, {}));
  for (auto& each : gets)
    must(each.wait_for_completion());
  for (std::size_t at = 0; at < puts.size(); ++at) {
    must(puts[at].wait_for_completion());
    BOOST_CHECK(results[at].fetched() == sources[at].here);
  }
}

BOOST_AUTO_TEST_CASE(both_sides_wait_for_their_streams_but_not_past_a_deadline,
                     TOWPATH_ON_THE_DOUBLE) {
  for (const bool sender_is_late : {true, false}) {
    gpu_numbers source{*way, 100'000, 5};
    gpu_numbers got{*way, 100'000};
    auto& late = sender_is_late ? source : got;
    const auto callers = must(way->hardware().make_stream());
    gpus->hold(callers->handle(), true);
    late.here.values[7] = 99;
    late.there.update_on(*callers);
    auto from = source.view();
    auto into = got.view();
    (sender_is_late ? from : into).stream = callers->handle();

    auto doomed = sender->put_async({from}, {.timeout = sender_is_late ? 50ms : 30s});
    BOOST_CHECK(sender_is_late ? fails(doomed.wait_for_completion(), errc::timeout, "its stream")
                               : fails(get(doomed, into, 50ms), errc::timeout));
    auto put = sender->put_async({from}, {});
    must(put.wait_for_admission());
    auto getting = receiver->get_async(put.metadata(), {into}, {});
    BOOST_CHECK(!getting.wait_for(relay_step::ended, 50ms));
    gpus->hold(callers->handle(), false);
    must(getting.wait_for_completion());
    BOOST_CHECK(got.fetched() == source.here);
  }
}

BOOST_AUTO_TEST_CASE(a_failing_gpu_gives_errors_and_never_wrong_bytes, TOWPATH_ON_THE_DOUBLE) {
  hand_over(100'000);
  int failures = 0;
  for (std::uint32_t round = 1; round <= 40; ++round) {
    gpu_numbers source{*way, 100'000, round};
    gpu_numbers got{*way, 100'000};
    gpus->set({.error = 0.08});
    auto put = sender->put_async({source.view()}, {});
    const auto outcome = put.wait_for_admission() ? get(put, got.view(), 300ms) : error{};
    put.cancel();
    static_cast<void>(put.wait_for_completion());
    gpus->set({});
    failures += outcome ? 0 : 1;
    BOOST_REQUIRE(!outcome || got.fetched() == source.here);
  }
  BOOST_TEST((failures > 0 && failures < 40));
  hand_over(100'000);
  BOOST_CHECK(
      eventually([this] { return sender->stats().used_bytes + gpus->count().queued == 0; }));
}

BOOST_AUTO_TEST_CASE(tensors_on_two_gpus_are_refused, TOWPATH_ON_THE_DOUBLE) {
  gpu_numbers source{*way, 400, 5};
  auto elsewhere = source.view();
  elsewhere.device.index = 1;
  BOOST_CHECK(fails(sender->put_async({source.view(), elsewhere}, {}).wait_for_completion(),
                    errc::invalid_argument, "GPUs 0 and 1"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
