#include <support/checks.hpp>

#include <towpath/relay/slot_table.hpp>

#include <array>
#include <atomic>
#include <random>
#include <thread>

namespace towpath::test {
namespace {

using namespace detail::relay;

constexpr receiver_number first{1};
constexpr receiver_number second{2};

struct four_slots {
  std::vector<std::uint64_t> memory = std::vector<std::uint64_t>(4 * slot_bytes / 8);
  slot_table slots{std::as_writable_bytes(std::span{memory})};

  void offer(std::uint64_t put, const slot_terms& terms = {}) const;

  /// Also checks the content.
  bool claim(std::uint64_t put, const slot_terms& terms, receiver_number claimant) const;
};

slot_places content_for(std::uint64_t put) {
  slot_places content{.count = put % (max_slot_tensors + 1), .has_witness = put % 2 != 0};
  content.places.fill({put, ~put});
  return content;
}

bool is_content_for(std::uint64_t put, const slot_places& content) {
  return content.has_witness == (put % 2 != 0) &&
         std::ranges::all_of(
             std::span{content.places}.first(content.count + put % 2),
             [put](const auto& each) { return each.region == put && each.address == ~put; });
}

void four_slots::offer(std::uint64_t put, const slot_terms& terms) const {
  slots.offer(put, terms, content_for(put), false);
}

bool four_slots::claim(std::uint64_t put, const slot_terms& terms, receiver_number claimant) const {
  slot_places content{.count = content_for(put).count};
  const bool claimed = slots.claim(put, terms, claimant, content);
  if (claimed && !is_content_for(put, content))
    std::abort();
  return claimed;
}

} // namespace

BOOST_FIXTURE_TEST_SUITE(slots_threads_test, four_slots)

BOOST_AUTO_TEST_CASE(a_claim_must_meet_the_terms_of_the_offer) {
  offer(5, {7, 9, 3});
  BOOST_CHECK(!claim(1, {7, 9, 3, true}, first));
  for (const auto& wrong : std::initializer_list<slot_terms>{
           {8, 9, 3, true}, {7, 8, 3, true}, {7, 9, 2, true}, {7, 9, 3, false}})
    BOOST_CHECK(!claim(5, wrong, first));
  BOOST_CHECK(claim(5, {7, 9, 3, true}, first));
  BOOST_CHECK(!claim(5, {7, 9, 3, true}, second));
  BOOST_CHECK(slots.end_claim(5, second, slot_phase::received).phase == slot_phase::free);
  BOOST_CHECK(slots.end_claim(5, first, slot_phase::offered).phase == slot_phase::offered);
  BOOST_CHECK(claim(5, {7, 9, 3, true}, second));
}

BOOST_AUTO_TEST_CASE(a_receiver_that_wakes_late_cannot_end_its_slots_next_put) {
  offer(2);
  BOOST_REQUIRE(claim(2, {}, first) && !slots.is_vacant(6));
  slots.withdraw(2);
  BOOST_REQUIRE(slots.is_vacant(6));
  offer(6);
  BOOST_REQUIRE(claim(6, {}, first));
  BOOST_CHECK(slots.end_claim(2, first, slot_phase::received).phase == slot_phase::free);
  BOOST_CHECK(slots.state(6).phase == slot_phase::claimed);
}

BOOST_AUTO_TEST_CASE(racing_sides_agree_on_each_outcome_and_no_end_goes_unnoticed) {
  constexpr std::uint64_t puts = 20'000;
  struct record {
    /// The put's bytes, which the sender overwrites as soon as the put has ended.
    std::atomic<std::uint64_t> source{0};
    /// These two are not atomic, so TSan reports it if the slot does not order their uses.
    int written_before_offer = 0;
    int written_before_end = 0;
    bool is_sent = false;
    bool awaits_frame = false;
    std::atomic<int> receptions{0};
    std::atomic<bool> is_told{false};
  };
  std::vector<record> records(puts + 1);
  std::atomic<std::uint64_t> latest{1};
  std::atomic<int> wrong{0};
  const auto receive = [&](receiver_number self) {
    for (auto put = latest.load(); put <= puts; put = latest.load(std::memory_order_relaxed)) {
      if (!claim(put, {.secret = put, .reads_process = true}, self)) {
        std::this_thread::yield();
        continue;
      }
      auto& own = records[put];
      const bool is_right =
          own.written_before_offer == 1 && own.source.load(std::memory_order_relaxed) == put;
      own.written_before_end = 1;
      if (put % 3 == 0)
        std::this_thread::yield();
      const auto ended = slots.end_claim(put, self, slot_phase::received);
      own.receptions += ended.is_finished() ? 1 : 0;
      own.is_told = ended.watched;
      wrong += ended.is_finished() && !is_right ? 1 : 0;
    }
  };
  std::array receivers{std::thread{receive, first}, std::thread{receive, second}};
  std::mt19937 random{1};
  for (std::uint64_t put = 1; put <= puts; ++put) {
    auto& own = records[put];
    latest.store(put, std::memory_order_relaxed);
    own.source.store(put, std::memory_order_relaxed);
    own.written_before_offer = 1;
    offer(put, {put});
    own.awaits_frame = random() % 2 == 0 && !slots.watch(put).is_finished();
    // Some puts are given all the time they need, so that both outcomes occur under any load.
    for (auto patience = put % 1000 == 0 ? SIZE_MAX : random() % 200;
         patience > 0 && !slots.state(put).is_finished(); --patience)
      if (patience > 1000)
        std::this_thread::yield();
    own.is_sent = slots.withdraw(put).is_finished();
    wrong += own.is_sent && own.written_before_end != 1 ? 1 : 0;
    own.source.store(0, std::memory_order_relaxed);
  }
  latest = puts + 1;
  for (auto& each : receivers)
    each.join();
  BOOST_CHECK_EQUAL(wrong, 0);
  BOOST_CHECK(std::ranges::all_of(records, [](const record& each) {
    return each.receptions == (each.is_sent ? 1 : 0) &&
           (!each.is_sent || each.is_told == each.awaits_frame);
  }));
  const auto sent = std::ranges::count(records, true, &record::is_sent);
  BOOST_CHECK(sent >= 20 && std::cmp_less(sent, puts));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
