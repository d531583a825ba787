#include <support/leader_harness.hpp>

#include <random>

namespace towpath::test {
namespace {

std::uint32_t store(node& cache, const std::string& tenant, const ids& blocks) {
  return cache.store(as_tenant<kv::allocate_request>(tenant, blocks));
}

std::uint64_t blocks_of(const node& cache, const std::string& tenant, const std::string& tier) {
  for (const auto& each : cache.state.stats().namespaces)
    if (each.tenant == tenant && each.tier == tier)
      return each.blocks;
  return 0;
}

} // namespace

BOOST_AUTO_TEST_SUITE(tenants_test)

BOOST_AUTO_TEST_CASE(a_tenant_within_its_quota_keeps_its_blocks_through_a_burst) {
  for (const bool learns : {false, true}) {
    node cache{64 * block, UINT64_MAX, {}, {{32 * block, {{"small", 8 * block}}}, learns}};
    store(cache, "quiet", range_of(1, 24));
    for (std::uint32_t prompt = 1; prompt < 100; ++prompt)
      for (const auto& [tenant, offset] : {std::pair{"loud", 0U}, {"small", 50U}})
        BOOST_REQUIRE(store(cache, tenant, range_of(prompt * 100 + offset, 4)) == 4);
    BOOST_TEST(cache.lookup(range_of(1, 24)) == 24U);
    BOOST_TEST(blocks_of(cache, "loud", "memory") == 32U);
    BOOST_TEST(blocks_of(cache, "small", "memory") == 8U);
    BOOST_TEST(cache.lookup(range_of(9900, 4)) == 4U);
    const auto counters = cache.state.stats().counters;
    BOOST_TEST(counters.quota_evictions == counters.evicted_blocks);
  }
}

BOOST_AUTO_TEST_CASE(quotas_that_exceed_the_tier_spare_a_tenant_until_it_has_gone) {
  for (const bool learns : {false, true}) {
    node cache{64 * block, UINT64_MAX, {}, {{48 * block}, learns}};
    store(cache, "quiet", range_of(1, 40));
    std::uint32_t first = 0;
    const auto burst = [&] {
      for (int prompt = 0; prompt < 100; ++prompt)
        BOOST_REQUIRE(store(cache, "loud", range_of(first += 100, 4)) == 4);
    };
    burst();
    BOOST_TEST(blocks_of(cache, "quiet", "memory") == 40U);
    cache.pass(11min);
    burst();
    BOOST_TEST(blocks_of(cache, "loud", "memory") == 48U);
  }
}

BOOST_AUTO_TEST_CASE(a_store_past_the_quota_keeps_its_head_and_holds_nobody_up) {
  node cache{64 * block, UINT64_MAX, {}, {{8 * block}}};
  BOOST_TEST(store(cache, "a", range_of(1, 20)) == 8U);
  const auto pin = cache.send(ann, as_tenant<kv::pin_request>("a", range_of(1, 8)));
  BOOST_TEST(cache.call(as_tenant<kv::allocate_request>("a", {100})).refused == 1U);
  BOOST_TEST(store(cache, "b", {200}) == 1U);
  cache.release(pin);
  BOOST_TEST(store(cache, "a", {100}) == 1U);
  BOOST_CHECK(fails(cache.outcome(cache.send(ann, ask<kv::allocate_request>({300}, 9 * block))),
                    errc::out_of_memory, "tenant's quota of 512 B"));
}

BOOST_AUTO_TEST_CASE(quotas_hold_on_disk_for_loads_from_it_and_after_a_restart_with_less) {
  const auto quota = [](std::uint64_t blocks) { return tier_quotas{blocks * (page_size + 200)}; };
  node cache{16 * block, UINT64_MAX, {}, {{8 * block}}};
  cache.add_disk(64, 500ms, false, quota(24));
  store(cache, "quiet", range_of(1, 4));
  for (std::uint32_t prompt = 1; prompt < 40; ++prompt)
    store(cache, "t", range_of(prompt * 100, 4));
  BOOST_TEST(blocks_of(cache, "quiet", "disk") == 4U);
  BOOST_TEST(blocks_of(cache, "t", "disk") == 24U);
  for (std::uint32_t prompt = 34; prompt < 40; ++prompt)
    BOOST_TEST(cache.load(range_of(prompt * 100, 4)) == 4U);
  BOOST_TEST(blocks_of(cache, "quiet", "memory") == 4U);

  cache.call(kv::flush_request{});
  node restarted{16 * block};
  *restarted.file = *cache.file;
  restarted.add_disk(64, 500ms, false, quota(8));
  BOOST_TEST(blocks_of(restarted, "quiet", "disk") == 4U);
  BOOST_TEST(restarted.load(range_of(3800, 4)) + restarted.load(range_of(3900, 4)) == 8U);
}

BOOST_AUTO_TEST_CASE(a_purge_in_slices_hides_all_at_once_and_takes_no_more_than_its_tenant) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random{seed};
    node cache{48 * block, UINT64_MAX, {}, {.slice = 1 + random() % 3}};
    cache.add_disk(200);
    const auto tenant_of = [](std::uint32_t prompt) { return prompt % 2 == 0 ? "t" : "other"; };
    for (std::uint32_t prompt = 0; prompt < 30; ++prompt)
      store(cache, tenant_of(prompt), range_of(prompt * 10 + 1, 4));
    const auto under_way = cache.send(bob, ask<kv::allocate_request>({1000}));
    std::optional<result<purge_counts>> counts;
    cache.state.purge(
        {.tenant = "t"}, [&counts](auto got) { counts = std::move(got); }, cache.now());
    BOOST_REQUIRE(!counts);
    BOOST_TEST(cache.commit(under_way, bob).refused == 1U);
    for (; !counts; cache.pass(kv::slice_pause)) {
      const auto prompt = static_cast<std::uint32_t>(random() % 30);
      const auto pin = cache.send(
          ann, as_tenant<kv::pin_request>(tenant_of(prompt), range_of(prompt * 10 + 1, 4)));
      BOOST_REQUIRE(cache.answer(pin).value().blocks == prompt % 2 * 4);
      cache.release(pin);
    }
    BOOST_TEST(must(*counts).at(1).blocks == 60U);
    BOOST_TEST(blocks_of(cache, "t", "memory") + blocks_of(cache, "t", "disk") == 0U);
    BOOST_TEST(blocks_of(cache, "other", "disk") == 60U);
    BOOST_TEST(store(cache, "t", {1}) == 1U);
  }
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
