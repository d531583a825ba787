#include <support/leader_harness.hpp>

#include <random>

namespace towpath::test {
namespace {

const kv::flush_request flush;

/// Memory for four blocks over a disk for about 64.
struct tiered : node {
  explicit tiered(duration ttl = {}) : node(4 * block, UINT64_MAX, ttl) { add_disk(64); }

  void push_out_of_memory() { store(range_of(next_filler += 4, 4)); }

  std::optional<result<purge_counts>> purged;
  void purge(const purge_filter& filter) {
    state.purge(
        filter, [this](result<purge_counts> counts) { purged = std::move(counts); }, now());
    pass({});
  }

  std::uint32_t next_filler = 1000;
};

/// What a node finds on a copy of `file`, as after a kill.
std::uint32_t found_after_a_kill(const simulator::file_contents& file, const ids& blocks) {
  node restarted{4 * block};
  *restarted.file = file;
  restarted.add_disk(64);
  return restarted.load(blocks);
}

} // namespace

BOOST_AUTO_TEST_SUITE(tiers_test)

BOOST_FIXTURE_TEST_CASE(blocks_are_written_behind_and_promoted_on_a_hit, tiered) {
  store({1, 2, 3});
  push_out_of_memory();
  BOOST_CHECK_EQUAL(state.index().find(key_of(1)), no_block);
  BOOST_CHECK_EQUAL(load({1, 2, 3, 4}), 3U);
  BOOST_CHECK_EQUAL(load({1, 2, 3}), 3U);
  BOOST_CHECK(disk().counters->read_blocks == 3 && disk().counters->written_blocks == 7);
}

BOOST_FIXTURE_TEST_CASE(a_lookup_prefetches_at_most_half_of_memory, tiered) {
  store({1, 2, 3});
  push_out_of_memory();
  BOOST_CHECK_EQUAL(lookup({1, 2, 3}), 3U);
  disk_hangs = true;
  BOOST_CHECK_EQUAL(load({1, 2}), 2U);
  BOOST_CHECK_EQUAL(disk().counters->read_blocks, 2U);
}

BOOST_AUTO_TEST_CASE(a_filter_keeps_blocks_off_the_disk_until_they_come_again_or_the_node_stops) {
  node cache{4 * block};
  cache.add_disk(64, 500ms, true);
  cache.store({1, 2});
  BOOST_CHECK_EQUAL(cache.disk().blocks, 0U);
  cache.load({1});
  BOOST_CHECK_EQUAL(cache.disk().blocks, 1U);
  cache.store({5, 6, 7, 8});
  cache.store({1, 2, 3});
  BOOST_CHECK_EQUAL(cache.disk().blocks, 2U);
  cache.state.begin_stop(cache.now());
  cache.pass({});
  BOOST_CHECK(cache.state.has_stopped());
  BOOST_CHECK_EQUAL(found_after_a_kill(*cache.file, {1, 2, 3}), 3U);
}

BOOST_FIXTURE_TEST_CASE(a_flush_is_answered_only_once_the_headers_are_written, tiered) {
  disk_hangs = true;
  store({1, 2, 3});
  const auto flushing = send(ann, flush);
  BOOST_CHECK(!answer(flushing));
  disk_hangs = false;
  BOOST_CHECK(outcome(flushing));
  BOOST_CHECK(file->durable == file->bytes);
  BOOST_CHECK_EQUAL(found_after_a_kill(*file, {1, 2, 3}), 3U);
}

BOOST_FIXTURE_TEST_CASE(writes_outlive_a_kill_soon_even_with_no_flush, tiered) {
  store({1, 2});
  pass(200ms);
  BOOST_CHECK_EQUAL(found_after_a_kill(*file, {1, 2}), 2U);
  BOOST_CHECK(state.next_wakeup() == never);
}

BOOST_FIXTURE_TEST_CASE(a_read_that_hangs_is_a_counted_miss_before_the_deadline, tiered) {
  store({1, 2});
  push_out_of_memory();
  load({1});
  disk_hangs = true;
  auto wanted = ask<kv::pin_request>({1, 2});
  wanted.timeout_ms = 1000;
  const auto pin = send(ann, wanted);
  pass(999ms);
  BOOST_CHECK(answer(pin).value().blocks == 1 && state.stats().counters.read_timeouts == 1);
  release(pin);
  pass(5s);
  BOOST_CHECK(load({1, 2}) == 1 && !disk().problem.empty());
  disk_hangs = false;
  pass(1s);
  BOOST_CHECK(load({1, 2}) == 2 && disk().problem.empty());
}

BOOST_FIXTURE_TEST_CASE(a_disk_that_hangs_delays_one_store_and_is_used_again_later, tiered) {
  disk_hangs = true;
  store({1, 2, 3, 4});
  const auto waiting = send(ann, ask<kv::allocate_request>({5, 6, 7, 8}));
  BOOST_CHECK(!answer(waiting));
  pass(500ms);
  BOOST_CHECK_EQUAL(commit(waiting).blocks, 4U);
  for (std::uint32_t first = 10; first < 3000; first += 4)
    BOOST_REQUIRE_EQUAL(store(range_of(first, 4)), 4U);
  BOOST_CHECK_GT(disk().counters->skipped_writes, 2900U);
  disk_hangs = false;
  store({1, 2});
  push_out_of_memory();
  BOOST_CHECK_EQUAL(load({1, 2}), 2U);
}

BOOST_AUTO_TEST_CASE(stores_never_wait_for_a_tier_whose_longest_wait_is_zero) {
  node cache{2 * block};
  cache.add_disk(64, {});
  cache.disk_hangs = true;
  for (std::uint32_t first = 0; first < 100; first += 2)
    BOOST_REQUIRE_EQUAL(cache.store({first, first + 1}), 2U);
}

BOOST_FIXTURE_TEST_CASE(a_block_stored_again_while_its_write_was_overtaken_is_still_flushed,
                        tiered) {
  disk_hangs = true;
  store({1});
  pass(6s);
  push_out_of_memory();
  store({1});
  disk_hangs = false;
  // The one that is lost is the filler that made room for it.
  BOOST_CHECK(fails(outcome(send(ann, flush)), errc::io, "1 blocks"));
  BOOST_CHECK_EQUAL(found_after_a_kill(*file, {1}), 1U);
}

BOOST_FIXTURE_TEST_CASE(a_full_disk_fails_the_flush_by_name_and_catches_up_later, tiered) {
  disk_failure = ENOSPC;
  store({1, 2});
  BOOST_CHECK(fails(outcome(send(ann, flush)), errc::io, "the disk tier: cannot write"));
  BOOST_CHECK_EQUAL(load({1, 2}), 2U);
  disk_failure = 0;
  pass(3s);
  BOOST_CHECK(disk().blocks == 2 && disk().problem.empty());
}

BOOST_AUTO_TEST_CASE(a_flush_says_once_how_many_blocks_were_evicted_unwritten) {
  node cache{2 * block};
  cache.add_disk(64, {});
  auto other = ask<kv::allocate_request>({90});
  other.space.tenant = "other";
  cache.store(other, bob);
  cache.disk_hangs = true;
  for (std::uint32_t id = 1; id <= 10; ++id)
    cache.store({id});
  cache.disk_hangs = false;
  BOOST_CHECK(cache.outcome(cache.send(bob, flush)));
  BOOST_CHECK(fails(cache.outcome(cache.send(ann, flush)), errc::io,
                    "8 blocks (512 B) are not durable in the disk tier"));
  BOOST_CHECK(cache.outcome(cache.send(ann, flush)));
}

BOOST_AUTO_TEST_CASE(a_client_that_stored_nothing_is_told_what_one_that_has_left_lost) {
  node cache{block};
  cache.add_disk(64, {});
  cache.disk_hangs = true;
  cache.store({1});
  cache.store({2});
  cache.state.on_closed(ann, cache.now());
  cache.disk_hangs = false;
  BOOST_CHECK(fails(cache.outcome(cache.send(bob, flush)), errc::io, "1 blocks"));
}

BOOST_AUTO_TEST_CASE(only_a_client_that_has_flushed_waits_and_only_while_the_tier_answers) {
  node cache{2 * block};
  cache.add_disk(64, {});
  cache.call(flush);
  cache.disk_hangs = true;
  cache.store({1, 2});
  const auto waiting = cache.send(ann, ask<kv::allocate_request>({3, 4}));
  cache.pass(900ms);
  BOOST_CHECK(!cache.answer(waiting));
  BOOST_CHECK_EQUAL(cache.store(ask<kv::allocate_request>({9}), bob), 1U);
  cache.pass(100ms);
  BOOST_CHECK_EQUAL(cache.commit(waiting).blocks, 2U);
}

BOOST_AUTO_TEST_CASE(a_flush_under_way_keeps_its_blocks_from_the_stores_of_others) {
  node cache{2 * block};
  cache.add_disk(64, {});
  cache.disk_hangs = true;
  cache.store({1, 2});
  const auto flushing = cache.send(ann, flush);
  const auto waiting = cache.send(bob, ask<kv::allocate_request>({3, 4}));
  BOOST_CHECK(!cache.answer(waiting));
  cache.disk_hangs = false;
  BOOST_CHECK(cache.outcome(flushing) && cache.answer(waiting));
  BOOST_CHECK_EQUAL(found_after_a_kill(*cache.file, {1, 2}), 2U);
}

BOOST_AUTO_TEST_CASE(whatever_the_disk_does_a_flush_that_succeeds_has_made_its_stores_durable) {
  int successes = 0;
  int failures = 0;
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    std::mt19937_64 random{seed};
    node cache{(1 + random() % 4) * block};
    cache.add_disk(64, random() % 2 * 500ms);
    ids unflushed;
    for (std::uint32_t id = 1; id < 40; ++id) {
      cache.disk_hangs = random() % 3 == 0;
      cache.disk_failure = random() % 12 == 0 ? EIO : 0;
      const auto lease = cache.send(ann, ask<kv::allocate_request>({id}));
      while (!cache.answer(lease))
        cache.pass(300ms);
      cache.commit(lease);
      unflushed.push_back(id);
      if (random() % 6 != 0)
        continue;
      cache.disk_hangs = false;
      const bool succeeded = static_cast<bool>(cache.outcome(cache.send(ann, flush)));
      ++(succeeded ? successes : failures);
      for (const auto each : std::exchange(unflushed, {}))
        BOOST_REQUIRE(!succeeded || found_after_a_kill(*cache.file, {each}) == 1);
    }
  }
  BOOST_CHECK(successes > 10 && failures > 10);
}

BOOST_AUTO_TEST_CASE(a_tier_with_no_room_has_a_problem_and_fails_each_flush_until_it_has) {
  node cache{4 * block};
  cache.file->room = 0;
  cache.add_disk(64);
  cache.store({1, 2});
  BOOST_CHECK(!cache.disk().problem.empty() && cache.disk().counters->skipped_writes == 2);
  for (int round = 0; round < 2; ++round)
    BOOST_CHECK(fails(cache.outcome(cache.send(ann, flush)), errc::io, "no room"));
  cache.file->room = UINT64_MAX;
  cache.pass(11s);
  BOOST_CHECK(cache.outcome(cache.send(ann, flush)) && cache.disk().problem.empty());
  BOOST_CHECK_EQUAL(found_after_a_kill(*cache.file, {1, 2}), 2U);
}

BOOST_AUTO_TEST_CASE(a_flush_reports_the_end_of_a_prompt_that_is_longer_than_the_tier) {
  node cache{64 * block};
  cache.add_disk(16);
  cache.store(range_of(1, 40));
  const auto outcome = cache.outcome(cache.send(ann, flush));
  BOOST_CHECK(fails(outcome, errc::io, std::to_string(40 - cache.disk().blocks) + " blocks"));
  BOOST_CHECK_EQUAL(cache.disk().counters->skipped_writes, 40 - cache.disk().blocks);
}

BOOST_AUTO_TEST_CASE(a_disk_tier_grows_once_its_file_system_has_room) {
  node cache{4 * block};
  cache.file->room = 0;
  cache.add_disk(64);
  BOOST_CHECK(cache.store({1}) == 1 && cache.disk().capacity_bytes == 0);
  cache.file->room = UINT64_MAX;
  cache.pass(11s);
  cache.store({2});
  cache.call(flush);
  BOOST_CHECK_EQUAL(found_after_a_kill(*cache.file, {2}), 1U);
}

BOOST_FIXTURE_TEST_CASE(a_purge_takes_all_tiers_and_the_stores_in_flight, tiered) {
  auto other = ask<kv::allocate_request>({9});
  other.space.tenant = "kept";
  store(other);
  store({1, 2});
  push_out_of_memory();
  disk_hangs = true;
  store({3});
  const auto copying = send(bob, ask<kv::allocate_request>({5}));
  purge({.tenant = "t"});
  BOOST_CHECK(!purged && lookup({1}) + lookup({3}) == 0);
  disk_hangs = false;
  const auto late = commit(copying, bob);
  BOOST_CHECK(late.blocks == 0 && late.refused == 1);
  BOOST_CHECK_EQUAL(must(purged.value()).at(1).blocks, 6U);
  BOOST_CHECK_EQUAL(found_after_a_kill(*file, {1}) + found_after_a_kill(*file, {3}), 0U);
  BOOST_CHECK_EQUAL(lookup({9}), 1U);

  auto next_round = ask<kv::allocate_request>({6});
  next_round.round = kv::call_round::again;
  BOOST_CHECK_EQUAL(call(next_round).refused, 1U);
  BOOST_CHECK_EQUAL(store({6}), 1U);
}

BOOST_FIXTURE_TEST_CASE(a_purge_names_a_model_with_or_without_its_revision, tiered) {
  store({1});
  for (const auto* other : {"m@", "m@r2", "r", "M"})
    purge({other});
  purge({"m", "someone else"});
  BOOST_CHECK_EQUAL(lookup({1}), 1U);
  purge({"m@r"});
  BOOST_CHECK_EQUAL(lookup({1}), 0U);
}

BOOST_AUTO_TEST_CASE(blocks_expire_in_every_tier_and_promotion_does_not_renew_them) {
  tiered cache{10s};
  cache.store({1, 2});
  cache.pass(6s);
  cache.push_out_of_memory();
  BOOST_CHECK_EQUAL(cache.load({1, 2}), 2U);
  cache.pass(4s);
  BOOST_CHECK(cache.lookup({1, 2}) == 0 && cache.disk().blocks == 4);
  cache.pass(8s);
  BOOST_CHECK(cache.disk().used_bytes + cache.state.index().used_bytes() == 0);
  BOOST_CHECK(cache.state.next_wakeup() == never);
}

BOOST_AUTO_TEST_CASE(blocks_keep_their_age_when_the_clock_is_set_back) {
  tiered cache{10s};
  cache.clock_error = 24h;
  cache.store({1, 2});
  cache.pass(6s);
  cache.clock_error = {};
  BOOST_CHECK_EQUAL(cache.lookup({1, 2}), 2U);
  BOOST_CHECK(cache.state.take_clock_steps() == 24h);
  cache.pass(4s);
  BOOST_CHECK_EQUAL(cache.lookup({1, 2}), 0U);
}

BOOST_AUTO_TEST_CASE(blocks_from_the_future_expire_and_fall_to_a_missed_purge) {
  tiered ahead;
  ahead.clock_error = 24h;
  ahead.store({1});
  ahead.call(flush);
  for (const bool purges : {false, true}) {
    node restarted{4 * block, UINT64_MAX, 10s};
    *restarted.file = *ahead.file;
    restarted.add_disk(64);
    const std::vector earlier{purge_record{{"m"}, wall_time{}}};
    restarted.state.catch_up({.repeated = earlier}, restarted.now());
    BOOST_CHECK_EQUAL(restarted.lookup({1}), 1U);
    if (purges)
      restarted.state.catch_up({.fresh = earlier}, restarted.now());
    else
      restarted.pass(10s);
    BOOST_CHECK_EQUAL(restarted.lookup({1}), 0U);
  }
}

BOOST_FIXTURE_TEST_CASE(a_client_that_dies_while_it_waits_for_the_disk_leaves_nothing, tiered) {
  store({1, 2});
  push_out_of_memory();
  disk_hangs = true;
  send(bob, ask<kv::pin_request>({1, 2}));
  send(bob, flush);
  state.on_closed(bob, now());
  disk_hangs = false;
  pass(1s);
  BOOST_CHECK(state.index().held_bytes() == 0 && state.stats().leases == 0);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
