#include <support/checks.hpp>

#include <towpath/relay/environment.hpp>
#include <towpath/relay/slot_receiver.hpp>
#include <towpath/relay/slot_sender.hpp>
#include <towpath/transports/forwarding_transport.hpp>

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

/// Both ends of a channel to this very process.
struct own_memory final : forwarding_transport {
  own_memory() : forwarding_transport("own", nullptr) {}

  result<exposure> expose(channel_id, const tensor_view& tensor) override {
    return exposure{{0, reinterpret_cast<std::uintptr_t>(tensor.data)}};
  }

  status pull(channel_id, const pull_request& request, const std::function<bool()>&) override {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto source = request.source.view_at(reinterpret_cast<void*>(request.source.address));
    copy_range(request.destination, source, request.range, {request.kernels.cached, 1});
    return {};
  }
};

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

BOOST_AUTO_TEST_CASE(callers_put_and_get_while_the_publisher_takes_what_they_hold) {
  environment world{.slot_count = 8, .tail_bytes = 128 << 10};
  world.memory = must(arena::create(4096 + world.bytes_after_pool(), 1, incarnation{1}));
  const auto path = std::make_shared<own_memory>();
  slot_sender sender{world, [] { return time_point{}; }};
  sender.expose_on(path, {});
  joined_slots receiver{path, {}, world.memory, sender.slots(), first, 0};
  std::atomic<operation_id> last_id{0};
  std::atomic<int> callers{2};
  std::atomic<int> wrong{0};
  std::atomic<int> received{0};
  std::atomic<int> refused{0};

  const auto call = [&](std::uint32_t seed) {
    for (std::mt19937 random{seed}; received < 1000;) {
      const auto id = ++last_id;
      std::vector<std::uint64_t> source(1 + random() % (1U << (random() % 16)), id);
      std::vector<std::uint64_t> got(source.size());
      const auto view = [](auto& words) {
        return tensor_view::contiguous(words.data(), dtype::u64, {std::ssize(words)});
      };
      const auto completion = std::make_shared<relay_completion>();
      put_order order{.facts = {.id = id, .timeout = 1min, .completion = completion},
                      .secret = ~id,
                      .tensors = {view(source)},
                      .kernels = portable_copy_kernels};
      if (!sender.hold(order)) {
        // A refused put keeps later ones from being held until the publisher has read it.
        ++refused;
        std::this_thread::sleep_for(300us);
        continue;
      }
      std::thread getter{[&] {
        const relay_metadata put{"", {}, id, ~id, {{dtype::u64, {std::ssize(got)}}}};
        wrong += receiver.get(put, std::array{view(got)}, portable_copy_kernels) ? 0 : 1;
      }};
      sender.retime({id, 2min});
      while (!completion->reached(relay_step::ended))
        if (!sender.collect(id) && !sender.stage_more(id))
          std::this_thread::yield();
      wrong += completion->outcome() && got == source ? 0 : 1;
      ++received;
      getter.join();
    }
    --callers;
  };
  std::array threads{std::thread{call, 1}, std::thread{call, 2}};
  for (std::vector<put_order> taken; callers != 0; std::this_thread::sleep_for(50us)) {
    for (auto unread = refused.exchange(0); unread > 0; --unread)
      sender.note_order_read();
    std::ranges::move(sender.take(), std::back_inserter(taken));
    std::erase_if(taken, [&sender](const put_order& each) {
      if (!sender.slots().state(each.facts.id).is_finished())
        return false;
      each.facts.completion->end(outcome_of(sender.slots().withdraw(each.facts.id)));
      return true;
    });
    sender.allow(std::uint64_t{1} << 20U, {});
  }
  for (auto& each : threads)
    each.join();
  BOOST_CHECK_EQUAL(wrong, 0);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
