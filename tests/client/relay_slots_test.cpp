#include <support/peer_process.hpp>

#include <towpath/relay/protocol.hpp>
#include <towpath/relay/read_chooser.hpp>

#include <future>
#include <random>

namespace towpath::test {
namespace {

boost::test_tools::assertion_result has_slots(boost::unit_test::test_unit_id) {
  boost::test_tools::assertion_result possible = two_stages::shares_memory();
  possible.message() << "only stages that share memory have slots";
  return possible;
}

struct joined_stages : two_stages {
  /// After these, the sender's puts begin on its caller's thread for the next few milliseconds.
  void warm_up() const { BOOST_REQUIRE(hands_over(64) && hands_over(64) && hands_over(64)); }
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(relay_slots_test, joined_stages,
                         *boost::unit_test::precondition(has_slots))

BOOST_AUTO_TEST_CASE(a_get_needs_no_answer_from_its_sender) {
  for (const std::size_t size : {std::size_t{4096}, one_mib, 4 * one_mib}) {
    if (size > 4096 && variant() == "staged")
      break;
    const peer_process peer{size};
    numbers got{size};
    must(receiver->get_async(peer.put(), {got.view()}, {}).wait_for_completion());
    const auto metadata = peer.put();
    BOOST_REQUIRE(eventually([&] { return bool{receiver->explain(metadata)}; }));
    std::this_thread::sleep_for(100ms);
    peer.freeze();
    got = numbers{size};
    BOOST_CHECK(receiver->get_async(metadata, {got.view()}, {}).wait_for_completion(5s));
    BOOST_CHECK(got == numbers(size, 1));
  }
}

BOOST_AUTO_TEST_CASE(a_sender_that_has_become_another_program_gives_no_wrong_bytes) {
  const peer_process peer{one_mib};
  numbers got{one_mib / 32};
  must(receiver->get_async(peer.put("put_small"), {got.view()}, {}).wait_for_completion());
  const auto metadata = peer.put("put_and_exec");
  std::vector<std::uint8_t> bytes(metadata.bytes());
  const auto into = tensor_view::contiguous(bytes.data(), dtype::u8, {std::ssize(bytes)});
  BOOST_CHECK(
      fails(receiver->get_async(metadata, {into}, {}).wait_for_completion(200ms), errc::timeout));
}

BOOST_AUTO_TEST_CASE(a_put_that_nobody_waits_for_still_ends) {
  numbers source{4096, 1};
  for (const bool is_received : {true, false}) {
    warm_up();
    auto owner = std::make_shared<int>();
    const std::weak_ptr watched = owner;
    const auto put = sender->put_async(
        {source.view()}, {.timeout = is_received ? 60s : 30ms, .keep_alive = std::move(owner)});
    numbers got{4096};
    BOOST_REQUIRE(!is_received || (get(put, got) && got == source));
    BOOST_REQUIRE(eventually([&put] { return put.completion().reached(relay_step::ended); }));
    BOOST_CHECK(watched.expired());
    BOOST_CHECK(is_received ? bool{put.completion().outcome()}
                            : put.completion().outcome().error().code == errc::timeout);
  }
}

BOOST_AUTO_TEST_CASE(fresh_puts_count_against_the_pool_and_wait_in_order) {
  numbers large{3 * one_mib, 1};
  numbers small{64, 1};
  warm_up();
  auto first = sender->put_async({large.view()}, {});
  auto second = sender->put_async({large.view()}, {});
  auto third = sender->put_async({small.view()}, {});
  BOOST_CHECK(first.wait_for_admission());
  BOOST_CHECK(!second.wait_for(relay_step::admitted, 30ms) &&
              !third.wait_for(relay_step::admitted, 0ms));
  BOOST_CHECK_EQUAL(sender->stats().used_bytes, 3 * one_mib);
  numbers got{3 * one_mib};
  must(get(first, got));
  BOOST_CHECK(second.wait_for_admission() && third.wait_for_admission());
}

BOOST_AUTO_TEST_CASE(a_fresh_put_cannot_be_had_after_a_cleanup_or_a_close) {
  numbers source{64, 1};
  numbers got{64};
  for (const bool closes : {false, true}) {
    warm_up();
    const auto put = sender->put_async({source.view()}, {.request_id = "r"});
    closes ? sender->close({}) : sender->cleanup("r");
    BOOST_CHECK(put.completion().reached(relay_step::ended));
    BOOST_CHECK(fails(put.completion().outcome(), errc::cancelled) && !get(put, got));
  }
  BOOST_CHECK(fails(sender->put_async({source.view()}, {}).wait_for_completion(), errc::cancelled));
}

BOOST_AUTO_TEST_CASE(a_closed_relay_gets_nothing) {
  numbers source{64, 1};
  warm_up();
  const auto put = sender->put_async({source.view()}, {});
  receiver->close({});
  BOOST_CHECK(fails(get(put, source), errc::cancelled));
}

BOOST_AUTO_TEST_CASE(both_sides_agree_on_every_outcome_whatever_the_size_and_the_timing) {
  std::mt19937 random{7};
  warm_up();
  int received = 0;
  for (std::uint32_t round = 1; round <= 600; ++round) {
    const auto size = 4 * (1 + random() % (std::size_t{1} << (4 + random() % 16)));
    numbers source{size, round};
    numbers got{size};
    auto put = sender->put_async({source.view()}, {.stage = round % 7 == 0});
    auto getting = std::async(std::launch::async, [&] { return get(put, got); });
    if (round % 3 == 0 && !put.wait_for(relay_step::ended, random() % 200 * 1us))
      put.cancel();
    const bool sent = bool{put.wait_for_completion()};
    std::ranges::fill(source.values, 0);
    const auto outcome = getting.get();
    // Bytes that are on their way inside a frame still arrive after their put has been cancelled.
    BOOST_REQUIRE(bool{outcome} == sent || (outcome && size <= detail::relay::inline_bytes));
    BOOST_REQUIRE(outcome ? got == numbers(size, round)
                          : outcome.error().code == errc::stale_handle);
    received += sent ? 1 : 0;
  }
  BOOST_CHECK_GE(received, 400);
  BOOST_CHECK(all_credit_is_back());
}

BOOST_AUTO_TEST_CASE(staging_for_speed_is_no_fallback_and_needs_no_room,
                     *boost::unit_test::precondition([](auto) { return variant() == "shm"; })) {
  for (const std::uint32_t credits : {1U, 8U}) {
    sender = stage(true, {.credits = credits});
    for (int round = 0; round < 7; ++round)
      BOOST_REQUIRE(hands_over(8 * one_mib));
    BOOST_CHECK_EQUAL(sender->stats().staging_fallbacks, 0U);
  }
}

BOOST_AUTO_TEST_CASE(the_faster_way_is_chosen_also_after_it_has_changed) {
  detail::relay::read_chooser chooser;
  for (const auto staging_time : {5ms, 20ms, 5ms}) {
    int staged = 0;
    for (int round = 0; round < 300; ++round) {
      const bool stages = chooser.choose();
      // Every third transfer is disturbed.
      chooser.record(stages, one_mib, (stages ? staging_time : 10ms) * (round % 3 == 0 ? 4 : 1));
      staged += stages && round >= 200 ? 1 : 0;
    }
    BOOST_CHECK(staging_time == 5ms ? staged >= 98 : staged <= 2);
  }
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
