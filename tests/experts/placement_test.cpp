#include <support/checks.hpp>

#include <towpath/experts/placement/placer.hpp>

#include <algorithm>
#include <deque>
#include <list>
#include <random>
#include <set>

namespace towpath::test {
namespace {

using namespace detail::experts;

constexpr std::uint32_t experts = 40;

/// Placers that act at seeded times, on reports of seeded age.
struct cluster {
  struct host {
    placer state;
    std::map<std::uint32_t, std::uint64_t> rows;
    std::deque<host_report> reports;
  };

  explicit cluster(std::uint64_t seed) : random(seed) {}

  host& add(std::uint32_t slots, std::uint32_t replicas = 2) {
    const host_report self{.seed = random(), .slots = slots, .replicas = replicas};
    return hosts.emplace_back(host{{self, experts, 5}, {}, {self}});
  }

  std::size_t replicas_of(std::uint32_t expert) const {
    return std::ranges::count_if(hosts,
                                 [=](const host& each) { return each.rows.contains(expert); });
  }

  std::set<std::size_t> replica_counts() const {
    std::set<std::size_t> counts;
    for (std::uint32_t expert = 0; expert < experts; ++expert)
      counts.insert(replicas_of(expert));
    return counts;
  }

  void step(host& self) {
    std::vector<const host_report*> others;
    for (const auto& other : hosts)
      if (&other != &self)
        others.push_back(&other.reports[random() % other.reports.size()]);
    for (auto& [expert, rows] : self.rows)
      rows += (expert == hot ? 3000 : 30) / replicas_of(expert);
    self.state.measure(self.rows, now);
    const auto [load, changed] = self.state.step(others, now);
    for (const auto expert : changed) {
      BOOST_REQUIRE(load ? self.rows.emplace(expert, 0).second : self.rows.erase(expert) == 1);
      BOOST_REQUIRE_MESSAGE(replicas_of(expert) != 0, "an unload took the last replica");
    }
    BOOST_REQUIRE(self.rows.size() <= self.state.report().slots);
    moves += changed.size();
    self.reports.push_front(self.state.report());
    self.reports.resize(std::min<std::size_t>(self.reports.size(), 2));
  }

  void run_for(duration time) {
    for (const auto end = now + time; now < end; now += 500ms)
      for (auto& each : hosts)
        step(each);
  }

  std::list<host> hosts;
  std::mt19937_64 random;
  std::uint32_t hot = experts;
  std::size_t moves = 0;
  time_point now;
};

} // namespace

BOOST_AUTO_TEST_SUITE(placement_test)

BOOST_AUTO_TEST_CASE(a_plan_fills_what_fits_and_never_has_two_replicas_on_one_host) {
  std::mt19937_64 random{1};
  for (int trial = 0; trial < 300; ++trial) {
    const auto replicas = static_cast<std::uint32_t>(1 + random() % 3);
    std::vector<host_report> reports(1 + random() % 6);
    std::vector<const host_report*> hosts;
    std::size_t room = 0;
    for (auto& each : reports) {
      each = {.seed = random(),
              .slots = static_cast<std::uint32_t>(1 + random() % 60),
              .replicas = replicas};
      hosts.push_back(&each);
      room += std::min(each.slots, experts);
    }
    std::vector<std::size_t> used(hosts.size());
    std::size_t total = 0;
    for (const auto& placed : plan_placement(experts, hosts)) {
      BOOST_REQUIRE(std::set(placed.begin(), placed.end()).size() == placed.size());
      BOOST_REQUIRE(placed.size() >= std::min<std::size_t>(replicas, room / experts));
      total += placed.size();
      for (const auto host : placed)
        BOOST_REQUIRE(++used[host] <= reports[host].slots);
    }
    BOOST_REQUIRE(total == std::min<std::size_t>(room, experts * replicas));
  }
}

BOOST_AUTO_TEST_CASE(a_host_with_fixed_experts_counts_as_their_replica) {
  const host_report fixed{.seed = 1, .held = {3}};
  const host_report open{.seed = 2, .slots = experts, .replicas = 1};
  const auto plan = plan_placement(experts, std::array{&fixed, &open});
  BOOST_CHECK(plan[3] == std::vector{0U} && plan[4] == std::vector{1U});
}

BOOST_AUTO_TEST_CASE(as_hosts_come_and_go_replicas_are_rebuilt_and_the_last_is_never_unloaded) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    cluster all{seed};
    const auto replicas = static_cast<std::uint32_t>(1 + seed % 2);
    const auto add = [&] {
      all.add(static_cast<std::uint32_t>(14 * replicas + all.random() % 9), replicas);
    };
    for (int change = 0; change < 12; ++change) {
      if (all.hosts.size() > 3 && all.random() % 2 == 0)
        all.hosts.erase(
            std::next(all.hosts.begin(), static_cast<int>(all.random() % all.hosts.size())));
      else
        add();
      all.run_for(all.random() % 12 * 500ms);
    }
    all.run_for(1min);
    BOOST_REQUIRE_MESSAGE(all.replica_counts() == std::set<std::size_t>{replicas}, "seed " << seed);
    all.moves = 0;
    all.run_for(20s);
    BOOST_REQUIRE(all.moves == 0);
  }
}

BOOST_AUTO_TEST_CASE(a_hot_expert_gains_replicas_until_it_cools) {
  cluster all{1};
  for (int host = 0; host < 4; ++host)
    all.add(experts);
  all.hot = 7;
  all.run_for(30s);
  BOOST_TEST(all.replicas_of(7) == 4);
  BOOST_TEST(all.replicas_of(8) == 2);
  all.hot = experts;
  all.run_for(1min);
  BOOST_CHECK(all.replica_counts() == std::set<std::size_t>{2});
}

BOOST_AUTO_TEST_CASE(a_draining_host_waits_until_others_have_its_experts) {
  cluster all{1};
  auto& leaving = all.add(experts, 1);
  const auto& staying = all.add(experts, 1);
  all.run_for(20s);
  leaving.state.begin_drain();
  all.step(leaving);
  BOOST_CHECK(!leaving.state.is_handed_over());
  all.run_for(10s);
  BOOST_CHECK(leaving.state.is_handed_over() && staying.rows.size() == experts);
}

BOOST_AUTO_TEST_CASE(a_draining_host_does_not_wait_for_hosts_that_are_full) {
  cluster all{1};
  auto& leaving = all.add(30, 1);
  all.add(15, 1);
  all.run_for(20s);
  leaving.state.begin_drain();
  all.run_for(5s);
  BOOST_CHECK(leaving.state.is_handed_over());
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
