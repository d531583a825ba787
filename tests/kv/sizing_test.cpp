#include <support/checks.hpp>

#include <towpath/kv/leader/prefix_index.hpp>
#include <towpath/kv/leader/sizing/hit_curve.hpp>

#include <algorithm>
#include <cstring>
#include <map>
#include <random>

namespace towpath::test {
namespace {

using chain = std::vector<block_key>;
using rates = std::array<double, 6>;

chain extended(chain keys, std::uint64_t added, std::mt19937_64& random) {
  for (; added > 0; --added) {
    const std::array bits{random(), random()};
    std::memcpy(keys.emplace_back().bytes.data(), bits.data(), sizeof bits);
  }
  return keys;
}

/// Chats of one to six turns that all begin with the same block, with gaps of many lengths.
std::vector<chain> chats(std::uint64_t seed) {
  std::mt19937_64 random{seed};
  const auto prompt = extended({}, 1, random);
  std::multimap<std::uint64_t, chain> by_time;
  for (std::uint64_t chat = 0; chat < 2500; ++chat) {
    auto history = extended(prompt, 2 + random() % 12, random);
    for (auto time = chat, turns = 1 + random() % 6; turns > 0; --turns) {
      by_time.emplace(time, history = extended(history, 1 + random() % 3, random));
      const auto longest_gap = std::uint64_t{8} << (random() % 7);
      time += 1 + random() % longest_gap;
    }
  }
  std::vector<chain> requests;
  for (auto& [time, request] : by_time)
    requests.push_back(std::move(request));
  return requests;
}

/// A real index with a curve beside it, which are called as the leader calls them.
class node {
public:
  node(std::uint64_t capacity, std::unique_ptr<kv::eviction_policy> made)
      : curve(*made), policy_(*made), index_(capacity * 64, std::move(made)) {
    curve.set_capacity(capacity);
  }

  void serve(const chain& keys) {
    curve.on_lookup(keys, true);
    auto blocks = index_.find_all(keys);
    const std::size_t found = std::ranges::find(blocks, no_block) - blocks.begin();
    hits_ += static_cast<double>(found);
    asked_ += static_cast<double>(keys.size());
    for (const auto block : std::span{blocks}.first(found))
      index_.hold(block);
    use({kv::use_kind::load, keys, blocks});
    for (auto at = found; at < keys.size(); ++at) {
      if (!index_.has_room(64))
        index_.remove(index_.victim().value());
      blocks[at] = index_.insert(keys[at], space_, {});
      index_.adopt(blocks[at], at == 0 ? no_block : blocks[at - 1]);
    }
    use({kv::use_kind::store, keys, blocks});
    for (const auto block : blocks)
      index_.drop(block);
    policy_.on_stop(keys, blocks, stop_reason::end_of_turn);
    curve.on_stop(keys, stop_reason::end_of_turn);
  }

  double hit_rate() const { return hits_ / asked_; }

  kv::hit_curve curve;

private:
  void use(const kv::block_use& request) {
    index_.use(request);
    curve.on_use(request);
  }

  kv::eviction_policy& policy_;
  kv::prefix_index index_;
  kv::namespace_id space_ = index_.namespaces().enter({"m", "", "", 64, 1});
  double hits_ = 0;
  double asked_ = 0;
};

/// A curve for LRU, which needs no tier.
struct lone_curve {
  /// Looks up `count` chains in turn, `rounds` times. A cache that cannot hold all gets no hits.
  void loop(std::size_t count, std::size_t rounds, bool is_own = true) {
    while (chains.size() < count)
      chains.push_back(extended({}, 10, random));
    for (std::size_t at = 0; at < count * rounds; ++at)
      curve.on_lookup(chains[at % count], is_own);
  }

  std::unique_ptr<kv::eviction_policy> policy = kv::make_lru_policy();
  kv::hit_curve curve{*policy};
  std::mt19937_64 random{1};
  std::vector<chain> chains;
};

void check_near(const rates& estimated, const rates& expected, double tolerance) {
  BOOST_CHECK(std::ranges::is_sorted(estimated));
  for (std::size_t at = 0; at < expected.size(); ++at)
    BOOST_TEST_CONTEXT("factor " << kv::sizing_factors[at]) {
      BOOST_CHECK_SMALL(estimated[at] - expected[at], tolerance);
    }
}

} // namespace

BOOST_AUTO_TEST_SUITE(sizing_test)

BOOST_AUTO_TEST_CASE(the_curve_is_within_three_points_of_real_caches) {
  for (const auto make : {kv::make_lru_policy, kv::make_learned_policy}) {
    const auto requests = chats(1);
    rates real{};
    rates estimated{};
    for (std::size_t at = 0; at < real.size(); ++at) {
      node sized{static_cast<std::uint64_t>(2000 * kv::sizing_factors[at]), make()};
      for (const auto& keys : requests)
        sized.serve(keys);
      real[at] = sized.hit_rate();
      if (kv::sizing_factors[at] == 1)
        estimated = sized.curve.hit_rates(real[at]);
    }
    BOOST_CHECK_GE(real.back() - real.front(), 0.2);
    check_near(estimated, real, 0.03);
  }
}

BOOST_FIXTURE_TEST_CASE(it_is_flat_before_any_lookup_and_without_a_capacity, lone_curve) {
  check_near(curve.hit_rates(0.5), {0.5, 0.5, 0.5, 0.5, 0.5, 0.5}, 1e-9);
  curve.on_lookup({}, true);
  loop(10, 3);
  check_near(curve.hit_rates(0), {}, 1e-9);
}

BOOST_FIXTURE_TEST_CASE(a_few_hundred_keys_give_the_exact_curve, lone_curve) {
  curve.set_capacity(70);
  loop(10, 4);
  check_near(curve.hit_rates(0), {0, 0, 0, 0.75, 0.75, 0.75}, 1e-9);
}

BOOST_FIXTURE_TEST_CASE(a_cache_keeps_the_start_of_a_chain_that_is_longer_than_it, lone_curve) {
  curve.set_capacity(8);
  loop(1, 2);
  check_near(curve.hit_rates(0.4), {0.1, 0.2, 0.4, 0.5, 0.5, 0.5}, 1e-9);
}

BOOST_FIXTURE_TEST_CASE(other_members_fill_the_cache_but_are_not_counted, lone_curve) {
  curve.set_capacity(70);
  loop(10, 2, false);
  loop(10, 1);
  check_near(curve.hit_rates(0), {0, 0, 0, 1, 1, 1}, 1e-9);
}

BOOST_FIXTURE_TEST_CASE(a_store_without_a_lookup_enters_the_sample, lone_curve) {
  curve.set_capacity(70);
  const std::vector blocks(10, no_block);
  while (chains.size() < 10)
    curve.on_use({kv::use_kind::store, chains.emplace_back(extended({}, 10, random)), blocks});
  loop(10, 1);
  check_near(curve.hit_rates(0), {0, 0, 0, 1, 1, 1}, 1e-9);
}

BOOST_FIXTURE_TEST_CASE(a_full_sample_thins_out_and_stays_right, lone_curve) {
  curve.set_capacity(100'000);
  loop(30'000, 4);
  BOOST_CHECK_LT(curve.sampled_keys(), kv::sampled_stack::max_entries);
  BOOST_CHECK_GT(curve.sampled_keys(), kv::sampled_stack::max_entries / 2);
  check_near(curve.hit_rates(0), {0, 0, 0, 0, 0.75, 0.75}, 0.03);
}

BOOST_FIXTURE_TEST_CASE(one_request_may_be_larger_than_the_sample, lone_curve) {
  curve.set_capacity(100'000'000);
  const auto keys = extended({}, 50'000, random);
  curve.on_lookup(keys, true);
  curve.on_lookup(keys, true);
  check_near(curve.hit_rates(0.5), {0.5, 0.5, 0.5, 0.5, 0.5, 0.5}, 1e-9);
}

BOOST_FIXTURE_TEST_CASE(the_sample_recovers_when_the_capacity_shrinks, lone_curve) {
  curve.set_capacity(100'000'000);
  for (std::size_t request = 0; request < 1000; ++request)
    curve.on_lookup(extended({}, 1000, random), false);
  curve.set_capacity(70);
  loop(10, 100);
  check_near(curve.hit_rates(0), {0, 0, 0, 1, 1, 1}, 0.03);
}

BOOST_AUTO_TEST_CASE(the_curve_never_falls_whatever_the_true_rate) {
  node sized{500, kv::make_learned_policy()};
  for (const auto& keys : chats(2)) {
    sized.serve(keys);
    for (const double actual : {0.0, 0.1, 0.9, 1.0}) {
      const auto curve = sized.curve.hit_rates(actual);
      if (!std::ranges::is_sorted(curve) || curve[0] < 0 || curve[2] != actual || curve[5] > 1)
        BOOST_FAIL("the curve through " << actual << " falls or is out of range");
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
