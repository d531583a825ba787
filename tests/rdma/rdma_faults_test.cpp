// Transfers of any shape, and cards that fail at any moment, on the stand-in.

#include <rdma/rdma_channel.hpp>

#include <towpath/transports/rdma/frame_sequence.hpp>

#include <future>
#include <random>

namespace towpath::test {
namespace {

using verbs::link_state;

struct two_networks {
  two_networks() {
    stand_in().install({roce_card("host0", 0, 1), roce_card("host1", 1, 1),
                        roce_card("guest0", 0, 2), roce_card("guest1", 1, 2)});
  }
};

struct two_rails : two_networks, rdma_channel {
  two_rails() : rdma_channel({"host0,host1"}, {"guest0,guest1"}, 48 * mib) {
    BOOST_REQUIRE(opens() && has_both());
  }

  bool has_both() const { return comes_to_use({"guest0", "guest1"}); }

  std::uint32_t up_to(std::uint32_t most) {
    return static_cast<std::uint32_t>(random() % most + 1);
  }

  std::mt19937 random{7};
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(rdma_faults_test, two_rails)

BOOST_AUTO_TEST_CASE(records_of_any_shape_are_moved_like_a_copy_from_the_arena) {
  // Tiny records in their thousands, a record larger than a ring, and a tile larger than a batch.
  std::vector<paged_records::shape> shapes{{.records = guards, .tile_bytes = 8},
                                           {.layers = 2, .tiles = 3, .tile_bytes = 7 << 20},
                                           {.records = 2, .tile_bytes = 20 << 20},
                                           {.records = 0}};
  while (shapes.size() < 24)
    shapes.push_back({up_to(40), up_to(6), up_to(5), 8 * up_to(4000)});
  for (const auto& each : shapes) {
    BOOST_TEST(stores_right(each, random()));
    BOOST_TEST(loads_right(each, up_to(2) == 1));
  }
}

BOOST_AUTO_TEST_CASE(layers_are_reported_in_order_once_they_are_there_and_never_if_stale) {
  const paged_records::shape sizes{.records = 10, .layers = 24, .tiles = 3, .tile_bytes = 65536};
  paged_records expected{sizes};
  must(memory->transfer(*expected.request(*memory, transfer_direction::read), {}));
  for (const bool evicts : {false, true}) {
    paged_records got{sizes};
    const auto request = got.request(*memory, transfer_direction::read, true);
    std::size_t reported = 0;
    request->on_stage = [&](std::size_t layer) {
      BOOST_TEST(layer == reported++);
      BOOST_TEST(std::memcmp(got.bytes.data(), expected.bytes.data(),
                             reported * sizes.records * sizes.layer_bytes()) == 0);
      if (evicts && layer == 0)
        memory->advance(6);
    };
    BOOST_TEST(must(run(*request)).current == (evicts ? 6 : 10));
    BOOST_TEST((reported == sizes.layers) == !evicts);
  }
}

BOOST_AUTO_TEST_CASE(a_card_of_either_side_may_die_at_any_request_and_is_used_again) {
  const paged_records::shape sizes{.records = 48, .layers = 2, .tiles = 2, .tile_bytes = 32768};
  const std::array cards{"host0", "guest1", "guest0", "host1"};
  std::uint64_t sent = 0;
  for (std::size_t round = 0; round < 12; ++round) {
    const auto* victim = cards[round % cards.size()];
    stand_in().cut_link_after(victim, up_to(12));
    auto moving = std::async(std::launch::async, [&] {
      return round % 3 == 0 ? stores_right(sizes, round) : loads_right(sizes, round % 3 == 1);
    });
    for (const auto last = sent + 20; sent < last; ++sent) {
      const byte_buffer payload(sent * 97, static_cast<std::byte>(sent));
      must(guest.path->send(channel, {frame_kind::notice, sent, payload}));
      must(host.path->send(invited.channel, {frame_kind::notice, sent, payload}));
    }
    BOOST_REQUIRE(moving.get());
    for (const auto& frames : {host.await_frames(sent), guest.await_frames(sent)}) {
      BOOST_REQUIRE_EQUAL(frames.size(), sent);
      for (std::uint64_t call = 0; call < sent; ++call)
        BOOST_REQUIRE(frames[call].call == call && frames[call].payload.size() == call * 97);
    }
    stand_in().set_link(victim, link_state::up);
    BOOST_REQUIRE(has_both());
  }
  BOOST_TEST(eventually([] { return stand_in().report("host0").live_queue_pairs == 2; }));
}

BOOST_AUTO_TEST_CASE(the_channel_ends_with_its_last_card) {
  stand_in().set_link("guest0", link_state::down);
  stand_in().set_link("host1", link_state::down);
  paged_records pages{{.records = 8, .tile_bytes = 1 << 20}};
  BOOST_TEST(fails(run(*pages.request(*memory, transfer_direction::read)), errc::unreachable,
                   "retry counter exceeded"));
  BOOST_TEST(fails(guest.await_close(channel), errc::unreachable));
  BOOST_TEST(fails(host.await_close(invited.channel), errc::unreachable));
}

BOOST_AUTO_TEST_CASE(a_stopped_pull_gives_up_a_card_that_hangs_and_nothing_lands_later) {
  paged_records source{{.records = 4, .tile_bytes = 1 << 20}};
  fill_counting(source.bytes, 9);
  const auto exposed = must(host.path->expose(invited.channel, source.view()));
  // The card writes straight into a destination in the puller's own arena.
  const auto own = must(arena::create(4 * mib, 1, incarnation{6}));
  const transport_side puller{
      must(rdma::make_rdma_transport({.exported = own, .rdma = {"guest0"}}))};
  const auto second = must(puller.path->dial(must(host.path->invite()).ticket));
  BOOST_REQUIRE(puller.has_opened(second));
  stand_in().set_link("guest0", link_state::stalled);
  const auto into = tensor_view::contiguous(own->bytes().data(), dtype::u8, {4 << 20});
  int asked = 0;
  BOOST_TEST(fails(
      puller.path->pull(second, {exposed.remote, into, {0, 4 * mib}, must(select_copy_kernels())},
                        [&] { return ++asked > 3; }),
      errc::cancelled));
  stand_in().set_link("guest0", link_state::up);
  BOOST_TEST(fails(puller.await_close(second), errc::io, "has stalled"));
  BOOST_TEST(std::ranges::count(memory_of(*own, arena_part::bytes), std::byte{}) == 4 << 20);
  BOOST_TEST(has_both());
}

BOOST_AUTO_TEST_CASE(frames_that_a_peer_does_not_take_hold_up_no_read) {
  const auto frozen = host.block_events();
  for (int count = 0; count < 100; ++count)
    must(guest.path->send(channel, {frame_kind::notice, 0, byte_buffer(8000)}));
  BOOST_TEST(loads_right({.records = 8, .tile_bytes = 1 << 20}));
}

BOOST_AUTO_TEST_CASE(packets_that_come_twice_or_early_give_each_frame_once) {
  rdma::frame_sequence sender;
  rdma::frame_sequence receiver;
  for (std::uint64_t call = 0; call < 30; ++call)
    must(sender.push({frame_kind::notice, call, byte_buffer(up_to(20000))}));
  std::vector<rdma::packet> packets;
  while (sender.has_packets()) {
    byte_buffer slot(rdma::packet::max_bytes);
    const auto [number, size] = sender.fill(slot.data());
    slot.resize(size);
    packets.insert(packets.end(), up_to(2), {number, slot});
  }
  std::ranges::shuffle(packets, random);
  for (const auto& each : packets)
    receiver.receive(each.number, each.bytes);
  for (std::uint64_t call = 0; call < 30; ++call)
    BOOST_TEST(must(receiver.pop()).value_or(frame{.call = 99}).call == call);
  BOOST_TEST((!receiver.has_gap() && !must(receiver.pop())));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
