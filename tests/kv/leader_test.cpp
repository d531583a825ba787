#include <support/leader_harness.hpp>

#include <towpath/kv/client/client_session.hpp>

#include <algorithm>
#include <random>
#include <set>

namespace towpath::test {

BOOST_AUTO_TEST_SUITE(leader_test)

BOOST_AUTO_TEST_CASE(hits_equal_those_of_a_plain_lru_list) {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    std::mt19937_64 random{seed};
    const std::size_t capacity = 1 + random() % 40;
    node cache{capacity * block};
    ids recent;
    for (int request = 0; request < 300; ++request) {
      ids chain;
      for (std::uint32_t id = 0; chain.size() < 1 + random() % 9;)
        chain.push_back(id = id * 3 + 1 + static_cast<std::uint32_t>(random() % 3));
      const auto miss =
          std::ranges::find_if(chain, [&](auto id) { return std::ranges::count(recent, id) == 0; });
      const auto pin = cache.send(ann, ask<kv::pin_request>(chain));
      BOOST_REQUIRE_EQUAL(cache.answer(pin).value().blocks, miss - chain.begin());
      cache.release(pin);
      cache.store(chain);
      std::erase_if(recent, [&](auto id) { return std::ranges::count(chain, id) != 0; });
      recent.insert(recent.begin(), chain.begin(), chain.end());
      recent.resize(std::min(recent.size(), capacity));
    }
  }
}

BOOST_AUTO_TEST_CASE(an_old_parent_outlives_its_recent_child) {
  node cache{3 * block};
  cache.store({1});
  cache.store({9});
  auto child = ask<kv::allocate_request>({2});
  child.parent = {key_of(1)};
  cache.store(child);
  cache.store({10});
  BOOST_CHECK(cache.lookup({1, 2}) == 2 && cache.lookup({9}) == 0);
  cache.store({11});
  BOOST_CHECK_EQUAL(cache.lookup({1, 2}), 1U);
}

BOOST_AUTO_TEST_CASE(orphans_are_legal_and_cycles_cannot_form) {
  node cache{3 * block};
  cache.store({1, 2, 3});
  BOOST_CHECK_EQUAL(cache.call(ask<kv::remove_request>({2, 2, 7})).blocks, 1U);
  BOOST_CHECK(cache.lookup({1, 2, 3}) == 1 && cache.lookup({3}) == 1);
  BOOST_CHECK_EQUAL(cache.store({1, 2, 3}), 1U);
  cache.store({3, 2, 1, 1});
  BOOST_CHECK_EQUAL(cache.store({4, 5, 6}), 3U);
}

BOOST_AUTO_TEST_CASE(a_block_is_visible_only_when_every_part_is_in) {
  node cache{8 * block};
  auto half = ask<kv::allocate_request>({1});
  half.space.cells = 2;
  BOOST_CHECK_EQUAL(cache.store(half), 1U);
  BOOST_CHECK(cache.call(ask<kv::probe_request>({1})).states.at(0) ==
              kv::block_state::being_stored);
  half.part = {1};
  const auto second = cache.send(bob, half);
  BOOST_CHECK_EQUAL(cache.call(half).blocks, 0U);
  BOOST_CHECK_EQUAL(cache.lookup({1}), 0U);
  cache.commit(second, bob);
  BOOST_CHECK_EQUAL(cache.lookup({1}), 1U);
  const auto& index = cache.state.index();
  BOOST_CHECK(index.written_at(index.find(key_of(1))) == wall_time{1234ms});
  BOOST_CHECK_EQUAL(cache.state.stats().namespaces.at(0).tenant, "t");
}

BOOST_AUTO_TEST_CASE(a_store_waits_for_pins_without_polling_and_in_order) {
  node cache{4 * block};
  cache.store({1, 2, 3});
  const auto pin = cache.send(bob, ask<kv::pin_request>({1, 2, 3}));
  const auto large = cache.send(ann, ask<kv::allocate_request>({10}, 3 * block));
  const auto small = cache.send(ann, ask<kv::allocate_request>({20}));
  BOOST_CHECK(!cache.answer(large) && !cache.answer(small));
  BOOST_CHECK(cache.state.next_wakeup() >= time_point{750ms});
  cache.release(pin, bob);
  BOOST_CHECK(cache.answer(large).value().blocks == 1 && cache.answer(small).value().blocks == 1);
  const auto late = cache.send(bob, ask<kv::allocate_request>({30}));
  cache.pass(10s);
  BOOST_CHECK(fails(cache.outcome(late), errc::timeout));
}

BOOST_AUTO_TEST_CASE(what_can_never_fit_is_answered_at_once) {
  node cache{2 * block};
  const auto refusal = cache.outcome(cache.send(ann, ask<kv::allocate_request>({1}, 1024)));
  BOOST_CHECK(
      fails(refusal, errc::out_of_memory, "1 KiB does not fit the node's memory tier of 128 B"));
  BOOST_CHECK_EQUAL(cache.store({1, 2, 3}), 2U);
  cache.send(bob, ask<kv::pin_request>({1}));
  BOOST_CHECK_EQUAL(cache.call(ask<kv::allocate_request>({1, 2, 3})).refused, 1U);
}

BOOST_AUTO_TEST_CASE(a_hung_writer_keeps_its_bytes_but_not_its_keys_or_pins) {
  node cache{8 * block, 2 * block};
  cache.store({1});
  cache.send(bob, ask<kv::pin_request>({1}));
  const auto writing = cache.send(bob, ask<kv::allocate_request>({5, 6, 7}));
  BOOST_CHECK(cache.answer(writing).value().blocks == 2 &&
              cache.answer(writing).value().limited == 1);
  cache.pass(3750ms);
  BOOST_CHECK(cache.state.stats().leases == 1 &&
              cache.state.stats().quarantined.at(0).bytes == 2 * block);
  BOOST_CHECK(cache.state.next_wakeup() == never);
  BOOST_CHECK_EQUAL(cache.store({5, 6}), 2U);
  BOOST_CHECK_EQUAL(cache.state.index().used_bytes(), 5 * block);
  BOOST_CHECK(fails(cache.outcome(cache.send(bob, cache.commit_of(writing))), errc::stale_handle));
  BOOST_CHECK_EQUAL(cache.state.index().used_bytes(), 3 * block);
}

BOOST_AUTO_TEST_CASE(a_dead_client_leaves_nothing) {
  node cache{4 * block};
  cache.store({1});
  cache.send(bob, ask<kv::pin_request>({1}));
  cache.send(bob, ask<kv::allocate_request>({5, 6, 7}));
  cache.send(bob, ask<kv::allocate_request>({8}));
  cache.state.on_closed(bob, {});
  const auto stats = cache.state.stats();
  BOOST_CHECK(stats.leases == 0 && stats.waiting_stores == 0 &&
              stats.tiers.at(0).used_bytes == block);
}

BOOST_AUTO_TEST_CASE(a_removed_block_keeps_its_bytes_while_pinned) {
  node cache{2 * block};
  cache.store({1});
  const auto pin = cache.send(bob, ask<kv::pin_request>({1}));
  cache.call(ask<kv::remove_request>({1}));
  const auto again = cache.call(ask<kv::allocate_request>({1, 2}));
  BOOST_CHECK_EQUAL(again.blocks, 1U);
  BOOST_CHECK_NE(again.locations.extents.at(0).offset,
                 cache.answer(pin).value().locations.extents.at(0).offset);
}

BOOST_AUTO_TEST_CASE(pins_in_every_other_slot_do_not_starve_a_large_block) {
  node cache{64 * block};
  for (std::uint32_t id = 0; id < 64; ++id) {
    cache.store({id});
    if (id % 2 == 0)
      cache.send(bob, ask<kv::pin_request>({id}));
  }
  const auto large = cache.call(ask<kv::allocate_request>({100}, 32 * block));
  std::set<std::uint32_t> offsets;
  for (const auto& piece : large.locations.extents)
    if (piece.size == block && piece.offset / block % 2 == 1)
      offsets.insert(piece.offset);
  BOOST_CHECK_EQUAL(offsets.size(), 32U);
}

BOOST_AUTO_TEST_CASE(the_key_table_grows_and_shrinks_without_losing_a_key) {
  node cache{3000 * block};
  for (std::uint32_t round = 0; round < 4; ++round) {
    ids chain(2000);
    std::ranges::generate(chain, [id = round * 2000]() mutable { return id++; });
    BOOST_CHECK_EQUAL(cache.store(chain), 2000U);
    BOOST_CHECK_EQUAL(cache.lookup(chain), 2000U);
  }
}

BOOST_AUTO_TEST_CASE(a_store_of_several_rounds_ends_once_it_stops_gaining_ground) {
  const kv_model model{"m", "r", dtype::u8, 1, {{1, 64, 0}}};
  std::array<std::uint8_t, 3 * block> bytes{};
  kv::client_session session{must(kv::block_geometry::create(model, {}))};
  session.submit(
      {kv_verb::store, must(kv_keys::from_tokens(model, std::vector<token_id>{1, 2, 3})),
       must(kv_tensors::dense({{tensor_view::contiguous(bytes.data(), dtype::u8, {1, 3, 64})}}))},
      {});
  // Another store evicts each round's block, so that as many are left as before.
  for (int round = 0; round < 2; ++round)
    session.on_frame({frame_kind::reply, session.take_effects().frames.at(0).call,
                      kv::encode_reply(kv::allocate_reply{.refused = 2, .limited = 1})},
                     {});
  BOOST_CHECK_EQUAL(session.take_effects().endings.at(0).outcome->refused, 2U);
}

BOOST_AUTO_TEST_CASE(malformed_frames_get_errors) {
  node cache{4 * block};
  const auto whole = encode(ask<kv::allocate_request>({1}));
  for (std::size_t size = 0; size < whole.size(); ++size)
    BOOST_REQUIRE(fails(kv::decode_request(std::span{whole}.first(size)), errc::protocol));
  auto newer = whole;
  newer[0] = std::byte{9};
  BOOST_CHECK(fails(kv::decode_request(newer), errc::protocol, "versions 9 and 1"));
  auto outside = ask<kv::pin_request>({1});
  outside.part = {1};
  BOOST_CHECK(fails(cache.outcome(cache.send(ann, outside)), errc::protocol));
  const auto lease = cache.send(ann, ask<kv::allocate_request>({1}));
  BOOST_CHECK(fails(cache.state.on_frame(
                        ann, {frame_kind::request, 99, encode(kv::commit_request{lease.id})}, {}),
                    errc::protocol));
  BOOST_CHECK(fails(cache.outcome(cache.send(bob, cache.commit_of(lease))), errc::stale_handle));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
