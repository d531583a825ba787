#include <support/checks.hpp>

#include <towpath/actors/credit_ledger.hpp>

#include <algorithm>
#include <random>

namespace towpath::test {
namespace {

constexpr holder_id ann{1};
constexpr holder_id bob{2};
constexpr holder_id cyd{3};

class pool {
public:
  explicit pool(const credit_pool_config& config) : ledger(config) {}

  lease_id ask(holder_id holder, std::uint64_t size = 1,
               when_hung if_hung = when_hung::quarantine) {
    return ledger.acquire({holder, size, now + 1min, if_hung, size}, now);
  }

  /// Null while the request waits.
  const result<credit>* answer(lease_id lease) {
    for (auto& made : ledger.take_decisions())
      BOOST_REQUIRE(answers_.emplace(made.lease, std::move(made.outcome)).second);
    const auto found = answers_.find(lease);
    return found == answers_.end() ? nullptr : &found->second;
  }

  void pass(duration time, std::optional<holder_id> alive = std::nullopt) {
    for (const auto end = now + time; now < end;) {
      now = std::min(end, ledger.next_wakeup());
      if (alive)
        ledger.renew(*alive, now);
      ledger.advance(now);
    }
  }

  credit_ledger ledger;
  time_point now;

private:
  std::map<lease_id, result<credit>> answers_;
};

} // namespace

BOOST_AUTO_TEST_SUITE(credit_ledger_test)

BOOST_AUTO_TEST_CASE(credits_are_ids_slots_or_ranges) {
  pool ids{{credit_kind::ids, 2}};
  BOOST_CHECK_EQUAL(must(*ids.answer(ids.ask(ann, 99))).position, 0U);
  BOOST_CHECK_EQUAL(must(*ids.answer(ids.ask(ann))).position, 1U);
  BOOST_CHECK(ids.answer(ids.ask(ann)) == nullptr);

  pool slots{{credit_kind::slots, 3000, 1024}};
  slots.ask(ann, 10);
  BOOST_CHECK_EQUAL(must(*slots.answer(slots.ask(ann, 1024))).position, 1024U);
  BOOST_CHECK(fails(*slots.answer(slots.ask(ann, 2048)), errc::invalid_argument,
                    "2 KiB can never fit; the pool grants at most 1 KiB"));

  pool ranges{{credit_kind::ranges, 1024, 64}};
  ranges.ask(ann, 65);
  const auto second = must(*ranges.answer(ranges.ask(ann, 300)));
  BOOST_CHECK(second.position == 128 && second.size == 320);
  BOOST_CHECK(fails(*ranges.answer(ranges.ask(ann, UINT64_MAX)), errc::invalid_argument));
  BOOST_CHECK(fails(credit_ledger::check({credit_kind::slots, 10, 64}), errc::invalid_argument));
}

BOOST_AUTO_TEST_CASE(a_large_request_is_not_overtaken) {
  pool ranges{{credit_kind::ranges, 100}};
  const auto first = ranges.ask(ann, 60);
  const auto large = ranges.ask(bob, 90);
  const auto small = ranges.ask(cyd, 10);
  BOOST_CHECK(ranges.answer(small) == nullptr);
  must(ranges.ledger.release(ann, first, ranges.now));
  BOOST_CHECK_EQUAL(must(*ranges.answer(large)).position, 0U);
  BOOST_CHECK_EQUAL(must(*ranges.answer(small)).position, 90U);
}

BOOST_AUTO_TEST_CASE(a_holder_at_its_limit_holds_nobody_up) {
  pool ranges{{.kind = credit_kind::ranges, .capacity = 100, .holder_limit = 50}};
  ranges.ask(ann, 50);
  BOOST_CHECK(ranges.answer(ranges.ask(ann, 1)) == nullptr);
  BOOST_CHECK_EQUAL(must(*ranges.answer(ranges.ask(bob, 50))).size, 50U);
}

BOOST_AUTO_TEST_CASE(waiters_end_by_deadline_cancel_or_a_full_queue) {
  pool ranges{{.kind = credit_kind::ranges, .capacity = 10, .queue_limit = 2}};
  ranges.ask(ann, 9);
  const auto cancelled = ranges.ask(bob, 5);
  const auto late = ranges.ask(bob, 6);
  BOOST_CHECK(fails(*ranges.answer(ranges.ask(cyd)), errc::overloaded));
  ranges.ledger.cancel(bob, 5, ranges.now);
  BOOST_CHECK(fails(*ranges.answer(cancelled), errc::cancelled));
  ranges.pass(59s);
  BOOST_CHECK(ranges.answer(late) == nullptr);
  ranges.pass(1s);
  BOOST_CHECK(fails(*ranges.answer(late), errc::timeout));
}

BOOST_AUTO_TEST_CASE(a_second_release_is_detected_even_after_the_id_is_lent_again) {
  pool ids{{credit_kind::ids, 1}};
  const auto first = ids.ask(ann);
  BOOST_CHECK(fails(ids.ledger.release(bob, first, ids.now), errc::stale_handle));
  must(ids.ledger.release(ann, first, ids.now));
  ids.ask(ann);
  BOOST_CHECK(fails(ids.ledger.release(ann, first, ids.now), errc::stale_handle));
  BOOST_CHECK_EQUAL(ids.ledger.stats().used, 1U);
}

BOOST_AUTO_TEST_CASE(a_hung_holder_loses_what_it_reads_and_keeps_what_it_writes) {
  pool ids{{credit_kind::ids, 3}};
  const auto read = ids.ask(ann, 1, when_hung::revoke);
  ids.ask(ann);
  ids.ask(bob, 1, when_hung::revoke);
  ids.pass(3s, bob);
  BOOST_CHECK_EQUAL(ids.ledger.stats().leases, 3U);
  ids.pass(750ms, bob);
  BOOST_CHECK(ids.ledger.stats().leases == 2 && ids.ledger.stats().quarantined == 1);
  BOOST_CHECK(fails(ids.ledger.release(ann, read, ids.now), errc::stale_handle));
  BOOST_CHECK_EQUAL(ids.ledger.stats().quarantined, 0U);
  ids.ledger.revoke(ann, ids.now);
  BOOST_CHECK_EQUAL(ids.ledger.stats().leases, 1U);
}

BOOST_AUTO_TEST_CASE(a_pause_of_the_pool_itself_condemns_nobody) {
  pool ids{{credit_kind::ids, 1}};
  ids.ask(ann, 1, when_hung::revoke);
  ids.ledger.advance(ids.now + 1h);
  BOOST_CHECK_EQUAL(ids.ledger.stats().leases, 1U);
}

BOOST_AUTO_TEST_CASE(random_use_keeps_the_books_and_answers_every_request_once) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    std::mt19937_64 random{seed};
    pool any{{static_cast<credit_kind>(seed % 3), 64, 8, seed % 2 * 32, 6}};
    std::vector<std::pair<holder_id, lease_id>> asked;
    for (int step = 0; step < 400; ++step) {
      const holder_id holder{random() % 4};
      const auto roll = random() % 20;
      if (roll < 9 || asked.empty())
        asked.emplace_back(holder,
                           any.ask(holder, random() % 40, static_cast<when_hung>(random() % 2)));
      else if (const auto [owner, lease] =
                   asked[asked.size() - 1 - random() % std::min<std::size_t>(asked.size(), 8)];
               roll < 16)
        static_cast<void>(any.ledger.release(owner, lease, any.now));
      else if (roll < 17)
        any.ledger.cancel(holder, random() % 40, any.now);
      else if (roll < 18)
        any.ledger.revoke(holder, any.now);
      else
        any.pass(random() % 5 * 1s);
      must(any.ledger.audit());
    }
    for (std::uint64_t holder = 0; holder < 4; ++holder)
      any.ledger.revoke(holder_id{holder}, any.now);
    BOOST_CHECK_EQUAL(any.ledger.stats().used, 0U);
    BOOST_CHECK(std::ranges::all_of(
        asked, [&any](const auto& each) { return any.answer(each.second) != nullptr; }));
    // The holes have joined again.
    BOOST_CHECK(*any.answer(any.ask(ann, seed % 3 == 2 ? 32 : 8)));
  }
}

BOOST_AUTO_TEST_CASE(a_sign_of_life_alone_does_not_end_a_quarantine) {
  lease_ledger<char> ledger{10, 1s};
  ledger.grant(ann, lease_id{1}, {.asset = 'r', .if_hung = when_hung::revoke}, {});
  ledger.grant(ann, lease_id{2}, {.asset = 'w', .charge = 4}, {});
  const auto next_hang = [&ledger] {
    for (;;)
      if (auto hangs = ledger.advance(ledger.next_wakeup()); !hangs.empty())
        return std::move(hangs[0]);
  };
  const auto first = next_hang();
  BOOST_CHECK(first.revoked.at(0).asset == 'r' && first.quarantined.at(0)->asset == 'w');
  ledger.heard_from(ann);
  BOOST_CHECK(ledger.open(ann).quarantined == 4 && ledger.next_wakeup() == never);

  ledger.grant(ann, lease_id{3}, {.asset = 'x', .charge = 2}, {});
  BOOST_CHECK_EQUAL(next_hang().quarantined.size(), 1U);
  BOOST_CHECK_EQUAL(ledger.open(ann).quarantined, 6U);
  ledger.lift_quarantine(ann, {});
  BOOST_CHECK(ledger.open(ann).quarantined == 0 && ledger.next_wakeup() != never);
  must(ledger.audit());
  BOOST_CHECK(ledger.close(ann).size() == 2 && ledger.accounts().empty());
}

BOOST_AUTO_TEST_CASE(a_holder_with_nothing_may_have_one_item_over_its_limit) {
  const lease_ledger<char> ledger{10, 1s};
  BOOST_CHECK_EQUAL(ledger.allowance(0, 16), 16U);
  BOOST_CHECK_EQUAL(ledger.allowance(4, 16), 6U);
  BOOST_CHECK_EQUAL(ledger.allowance(16, 1), 0U);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
