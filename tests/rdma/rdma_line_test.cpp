// What keeps a line full, shown by counting. It runs on Soft-RoCE, and on the stand-in.

#include <rdma/rdma_channel.hpp>

namespace towpath::test {
namespace {

/// 40 MiB, which is more than a ring holds, in blocks like those of an 8B model.
constexpr paged_records::shape large{.records = 20, .layers = 32, .tiles = 16, .tile_bytes = 4096};

struct one_link : rdma_channel {
  one_link() : rdma_channel({"rxe0"}, {"rxe1"}, 40 * mib) { BOOST_REQUIRE(opens()); }
};

struct two_links : rdma_channel {
  two_links() : rdma_channel({"rxe0,rxe2"}, {"rxe3,rxe1"}, 40 * mib) {
    BOOST_REQUIRE(opens() && comes_to_use({"rxe1", "rxe3"}));
    traffic::reset();
  }

  static void check_shares(const char* work) {
    const auto seen = traffic::so_far();
    BOOST_TEST(seen.bytes_by_card.size() == 2);
    for (const auto& [card, bytes] : seen.bytes_by_card) {
      BOOST_TEST_MESSAGE(work << ": " << card << " carried " << 100 * bytes / seen.bytes() << "%");
      BOOST_TEST(10 * bytes >= 4 * seen.bytes());
    }
    traffic::reset();
  }
};

} // namespace

BOOST_AUTO_TEST_SUITE(rdma_line_test)

BOOST_FIXTURE_TEST_CASE(a_load_keeps_8_mib_in_flight_with_few_completions, one_link) {
  for (const bool by_layer : {false, true}) {
    traffic::reset();
    // The stand-in's wire may be as fast as the posting, so it is held until the load waits.
    auto* fabric = verbs::fabric::find();
    if (fabric != nullptr)
      fabric->set_link("rxe1", verbs::link_state::stalled);
    BOOST_TEST(loads_right(large, by_layer, [fabric] {
      if (fabric != nullptr && traffic::so_far().requests != 0)
        fabric->set_link("rxe1", verbs::link_state::up);
      return false;
    }));
    const auto seen = traffic::so_far();
    BOOST_TEST_MESSAGE((by_layer ? "by layer: " : "whole: ")
                       << seen.peak_in_flight / mib << " MiB in flight, " << seen.requests
                       << " requests, " << seen.signalled << " signalled");
    BOOST_TEST(seen.peak_in_flight >= 8 * mib);
    // One for each MiB or part of one, and at most one for the guards of each layer.
    BOOST_TEST(seen.signalled <= (by_layer ? 3 * large.layers : 41));
  }
}

BOOST_FIXTURE_TEST_CASE(two_cards_share_a_load_a_store_and_a_pull, two_links) {
  BOOST_TEST(loads_right(large));
  check_shares("load");
  BOOST_TEST(stores_right(large, 2));
  check_shares("store");
  paged_records source{large};
  paged_records got{large};
  fill_counting(source.bytes, 3);
  must(pull(must(host.path->expose(invited.channel, source.view())), got.view()));
  BOOST_CHECK(got.bytes == source.bytes);
  check_shares("pull");
}

BOOST_FIXTURE_TEST_CASE(a_load_survives_the_loss_of_a_card_which_is_then_used_again, two_links) {
  std::once_flag cut;
  BOOST_TEST(loads_right(large, false, [&] {
    if (traffic::so_far().bytes() >= 8 * mib)
      std::call_once(cut, set_second_link, false);
    return false;
  }));
  // What the dead card had in flight was asked for twice.
  BOOST_TEST(traffic::so_far().bytes() > 40 * mib + mib / 2);
  BOOST_TEST(comes_to_use({"rxe1"}));
  BOOST_TEST(!warning_about("rdma_card_down", "rxe3").empty());
  must(guest.path->send(channel, {frame_kind::notice, 7, {}}));
  BOOST_TEST(host.await_frames(1).size() == 1);
  set_second_link(true);
  BOOST_TEST(comes_to_use({"rxe1", "rxe3"}));
  BOOST_TEST(!guest.has_closed(channel));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
