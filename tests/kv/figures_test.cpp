#include <support/leader_harness.hpp>

#include <towpath/core/checksum.hpp>

#include <random>

namespace towpath::test {
namespace {

using miss_counts = std::map<miss_reason, std::uint64_t>;
using enum miss_reason;

/// What one request adds to the node's misses.
template <class Ask>
miss_counts misses_of(node& cache, Ask request) {
  const auto before = cache.state.stats().lookups;
  request();
  const auto after = cache.state.stats().lookups;
  miss_counts added;
  for (std::size_t at = 0; at < after.missed.size(); ++at)
    if (after.missed[at] != before.missed[at])
      added[miss_reason_from(at)] = after.missed[at] - before.missed[at];
  return added;
}

miss_counts misses_of_lookup(node& cache, const ids& blocks) {
  return misses_of(cache, [&] { cache.lookup(blocks); });
}

/// The harness's keys share their first bytes on purpose, which real ones do not.
template <class Request>
Request with_digests(const std::string& tenant, const ids& blocks) {
  auto made = as_tenant<Request>(tenant, blocks);
  for (auto& key : made.keys) {
    const auto digest = checksum_of(std::as_bytes(std::span{key.bytes}));
    std::memcpy(key.bytes.data(), &digest, sizeof digest);
  }
  return made;
}

std::pair<std::uint64_t, std::uint64_t> asked_and_found(const node& cache) {
  const auto counts = cache.state.stats().lookups;
  return {counts.asked, counts.found()};
}

} // namespace

BOOST_AUTO_TEST_SUITE(figures_test)

BOOST_AUTO_TEST_CASE(a_lookup_and_its_load_count_once_and_any_other_load_counts) {
  node cache{16 * block};
  cache.store({1, 2, 3});
  cache.lookup({1, 2, 3, 4, 5});
  const auto pin = cache.send(bob, ask<kv::pin_request>({2, 3}));
  BOOST_TEST(cache.answer(pin).value().promised == 2U);
  BOOST_CHECK(asked_and_found(cache) == std::pair(5UL, 3UL));
  cache.load({2, 3});
  BOOST_CHECK(asked_and_found(cache) == std::pair(7UL, 5UL));

  cache.lookup({7, 8});
  cache.store({7, 8});
  cache.load({7, 8});
  BOOST_CHECK(asked_and_found(cache) == std::pair(11UL, 7UL));

  cache.lookup({7, 8});
  cache.pass(2min);
  cache.load({7, 8});
  BOOST_CHECK(asked_and_found(cache) == std::pair(15UL, 11UL));
}

BOOST_AUTO_TEST_CASE(a_request_that_asks_again_counts_once_and_so_do_its_ranks) {
  node cache{16 * block};
  auto again = ask<kv::lookup_request>({1, 2});
  again.request_id = "r1";
  cache.call(again);
  cache.call(again);
  auto second_rank = ask<kv::pin_request>({5});
  second_rank.purpose = kv::locate_purpose::other;
  cache.call(second_rank);
  BOOST_CHECK(asked_and_found(cache) == std::pair(2UL, 0UL));
}

BOOST_AUTO_TEST_CASE(each_missed_block_has_its_reason) {
  node cache{4 * block, UINT64_MAX, 1min};
  BOOST_CHECK(misses_of_lookup(cache, {1, 2}) == (miss_counts{{never_seen, 2}}));
  cache.store({1, 2, 3});
  cache.store({11, 12, 13});
  BOOST_CHECK(misses_of_lookup(cache, {1, 2, 3, 4}) ==
              (miss_counts{{never_seen, 1}, {evicted, 2}}));

  const auto pin = cache.send(ann, ask<kv::pin_request>({11, 12, 13}));
  cache.send(ann, kv::damage_notice{pin.id, 1});
  cache.release(pin);
  // The last block is there, and of no use behind the damaged one.
  BOOST_CHECK(misses_of_lookup(cache, {11, 12, 13}) == (miss_counts{{damaged, 2}}));

  cache.pass(61s);
  BOOST_CHECK(misses_of_lookup(cache, {11}) == (miss_counts{{expired, 1}}));
  cache.store({21, 22});
  cache.state.purge(
      {}, [](const auto&) {}, cache.now());
  BOOST_CHECK(misses_of_lookup(cache, {21, 22}) == (miss_counts{{purged, 2}}));
}

BOOST_AUTO_TEST_CASE(a_block_that_is_lost_between_a_lookup_and_its_load_is_a_miss) {
  node cache{4 * block};
  cache.store({1, 2, 3});
  cache.lookup({1, 2, 3});
  cache.store({11, 12});
  BOOST_CHECK(misses_of(cache, [&] { cache.load({1, 2, 3}); }) == (miss_counts{{evicted, 1}}));
  BOOST_CHECK(asked_and_found(cache) == std::pair(3UL, 2UL));
}

BOOST_AUTO_TEST_CASE(a_load_that_a_hung_tier_cuts_short_has_timed_out) {
  node cache{4 * block};
  cache.add_disk(64);
  cache.store({1, 2, 3});
  cache.store({11, 12, 13, 14});
  cache.disk_hangs = true;
  auto wanted = ask<kv::pin_request>({1, 2, 3});
  wanted.timeout_ms = 400;
  const auto pin = cache.send(ann, wanted);
  cache.pass(1s);
  const auto got = cache.answer(pin).value();
  BOOST_TEST((got.blocks == 0 && got.promised == 3));
  const kv::shortfall_notice report{wanted.space, {key_of(1)}, 3};
  BOOST_CHECK(misses_of(cache, [&] { cache.send(ann, report); }) == (miss_counts{{timed_out, 3}}));
  // No client can report more than has been found.
  BOOST_CHECK(misses_of(cache, [&] { cache.send(ann, report); }).empty());
  cache.pass(5s);
  BOOST_CHECK(misses_of_lookup(cache, {1, 2, 3}) == (miss_counts{{timed_out, 3}}));
}

BOOST_AUTO_TEST_CASE(the_figures_equal_what_the_clients_got_for_any_number_of_tenants) {
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    std::mt19937_64 random{seed};
    node cache{64 * block};
    std::set<std::uint32_t> stored;
    lookup_counts expected;
    for (int request = 0; request < 1000; ++request) {
      const auto tenant = static_cast<std::uint32_t>(random() % (1 + seed * 150));
      ids chain;
      for (std::uint32_t id = 0; chain.size() < 1 + random() % 6;)
        chain.push_back(tenant << 16U |
                        (id = id * 3 + 1 + static_cast<std::uint32_t>(random() % 3)));
      const auto name = std::to_string(tenant);
      if (random() % 2 == 0)
        cache.call(with_digests<kv::lookup_request>(name, chain));
      const auto pin = cache.send(ann, with_digests<kv::pin_request>(name, chain));
      cache.release(pin);
      cache.store(with_digests<kv::allocate_request>(name, chain));
      expected.asked += chain.size();
      for (const auto id : std::span{chain}.subspan(cache.answer(pin).value().blocks))
        ++expected
              .missed[static_cast<std::size_t>(stored.insert(id).second ? never_seen : evicted)];
    }
    const auto stats = cache.state.stats();
    BOOST_CHECK(stats.lookups.asked == expected.asked && stats.lookups.missed == expected.missed);
    std::uint64_t found = 0;
    for (const auto& row : stats.usage)
      found += row.counts.found();
    BOOST_TEST(found == expected.found());
    BOOST_TEST(stats.usage.size() <= 257U);
  }
}

BOOST_AUTO_TEST_CASE(the_history_has_each_step_and_no_more_than_half_an_hour) {
  node cache{4 * block};
  cache.lookup({1, 2});
  cache.pass(35s);
  cache.lookup({1, 2, 3});
  std::vector<std::uint64_t> asked;
  for (const auto& step : cache.state.stats(cache.now() + 10s).history)
    asked.push_back(step.asked_blocks);
  BOOST_CHECK(asked == (std::vector<std::uint64_t>{2, 0, 0, 3, 0}));
  BOOST_TEST(cache.state.stats(cache.now() + 24h).history.size() == 180U);
}

BOOST_AUTO_TEST_CASE(a_watcher_that_follows_the_feed_knows_where_each_block_is) {
  std::mt19937_64 random{1};
  node cache{8 * block};
  cache.add_disk(24);
  auto last = cache.call(kv::watch_request{});
  BOOST_TEST(last.has_gap == 1);
  std::map<std::uint64_t, kv::block_state> known;
  const auto all = ask<kv::places_request>(range_of(0, 80));
  for (int step = 0; step < 200; ++step) {
    const auto chain = range_of(static_cast<std::uint32_t>(random() % 20 * 4), 1 + random() % 4);
    if (step % 50 == 49)
      cache.state.purge(
          {}, [](const auto&) {}, cache.now());
    else if (random() % 2 == 0)
      cache.store(chain);
    else
      cache.load(chain);
    last = cache.call(kv::watch_request{last.cursor});
    BOOST_REQUIRE(last.has_gap == 0);
    for (std::size_t at = 0; at < last.tags.size(); ++at)
      known[last.tags[at]] = last.states[at];
    const auto places = cache.call(all).states;
    for (std::size_t at = 0; at < places.size(); ++at)
      BOOST_REQUIRE(known[kv::tag_of(all.keys[at])] == places[at]);
  }
  BOOST_TEST(cache.call(kv::watch_request{last.cursor + 1}).has_gap == 1);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
