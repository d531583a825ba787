#include <support/checks.hpp>

#include <towpath/kv/leader/prefix_index.hpp>

#include <algorithm>
#include <cstring>
#include <map>
#include <random>

namespace towpath::test {
namespace {

using chain = std::vector<block_key>;
using workload = std::vector<chain>;

/// Requests, and why the answer to each stopped.
struct agent_workload {
  workload requests;
  std::vector<stop_reason> stops;
};

class generator {
public:
  /// Agents that each send their whole, growing history, in turn or at random.
  workload agent_loops(std::size_t agents, bool in_turn) {
    const auto system_prompt = extended({}, 4, 4);
    std::vector<std::pair<chain, std::uint64_t>> states(agents);
    workload requests;
    while (requests.size() < 2500) {
      auto& [history, steps_left] = states[(in_turn ? requests.size() : random_()) % agents];
      if (steps_left-- == 0)
        std::tie(history, steps_left) =
            std::pair{extended(system_prompt, 2, 10), 4 + random_() % 35};
      requests.push_back(history = extended(history, 1, 3));
    }
    return requests;
  }

  /// A question about one of many documents, whose popularity falls with a power of their rank.
  workload popular_documents(std::size_t documents, double power) {
    workload texts;
    std::vector<double> weights;
    while (texts.size() < documents) {
      texts.push_back(extended({}, 5, 40));
      weights.push_back(std::pow(texts.size(), -power));
    }
    std::discrete_distribution<std::size_t> pick{weights.begin(), weights.end()};
    workload requests;
    while (requests.size() < 3000)
      requests.push_back(extended(texts[pick(random_)], 1, 2));
    return requests;
  }

  workload two_turn_chats(std::size_t min_gap, std::size_t max_gap) {
    std::multimap<std::size_t, chain> by_time;
    for (std::size_t chat = 0; chat < 2000; ++chat) {
      const auto first = by_time.emplace(chat, extended({}, 4, 20))->second;
      by_time.emplace(chat + min_gap + random_() % (max_gap - min_gap + 1), extended(first, 1, 6));
    }
    workload requests;
    for (auto& [time, request] : by_time)
      requests.push_back(std::move(request));
    return requests;
  }

  /// Conversations in which each wait is about 10 or about 100 units of time. Either each keeps to
  /// one of the two, or it mostly calls quick tools and now and then waits for its user.
  agent_workload pausing_agents(bool keep_their_pace) {
    std::multimap<double, std::pair<chain, stop_reason>> by_time;
    for (std::size_t agent = 0; agent < 150; ++agent) {
      auto history = extended({}, 20, 40);
      auto time = static_cast<double>(agent) * 15;
      for (std::size_t turn = 0; turn < 25; ++turn) {
        const bool pauses = keep_their_pace ? agent % 2 == 0 : random_() % 3 == 0;
        history = extended(history, 1, 2);
        by_time.emplace(
            time, std::pair{history, pauses ? stop_reason::end_of_turn : stop_reason::tool_call});
        time += (pauses ? 100 : 10) * static_cast<double>(50 + random_() % 100) / 100;
      }
    }
    agent_workload made;
    for (auto& [time, turn] : by_time) {
      made.requests.push_back(std::move(turn.first));
      made.stops.push_back(turn.second);
    }
    return made;
  }

private:
  chain extended(chain keys, std::uint64_t least, std::uint64_t most) {
    for (auto added = least + random_() % (most - least + 1); added > 0; --added) {
      const std::array bits{random_(), random_()};
      std::memcpy(keys.emplace_back().bytes.data(), bits.data(), sizeof bits);
    }
    return keys;
  }

  std::mt19937_64 random_{1};
};

/// An index of small blocks, which is called as the leader calls it.
class tier {
public:
  tier(std::uint64_t capacity, std::unique_ptr<kv::eviction_policy> made)
      : policy(*made), index(capacity * 64, std::move(made)) {}

  /// Loads and then stores a request, and returns its hits. With `in_pieces` the load names only
  /// the hits, and each store only a few new keys, as from vLLM.
  std::size_t serve(std::span<const block_key> keys, bool in_pieces = false) {
    auto blocks = index.find_all(keys);
    const std::size_t found = std::ranges::find(blocks, no_block) - blocks.begin();
    const auto use = [&](kv::use_kind kind, std::size_t first, std::size_t end) {
      index.use(
          {kind, keys.first(end).subspan(first), std::span{blocks}.first(end).subspan(first)});
    };
    for (const auto block : std::span{blocks}.first(found))
      index.hold(block);
    use(kv::use_kind::load, 0, in_pieces ? found : keys.size());
    std::size_t stored = 0;
    for (std::size_t at = found; at < keys.size(); ++at) {
      if (in_pieces && (at - found) % 8 == 1)
        use(kv::use_kind::store, std::exchange(stored, at), at);
      if (!index.has_room(64))
        index.remove(index.victim().value());
      blocks[at] = index.insert(keys[at], space_, {});
      index.adopt(blocks[at], at == 0 ? no_block : blocks[at - 1]);
    }
    use(kv::use_kind::store, stored, keys.size());
    for (const auto block : blocks)
      index.drop(block);
    return found;
  }

  void stop(std::span<const block_key> keys, stop_reason why) {
    policy.on_stop(keys, index.find_all(keys), why);
  }

  kv::eviction_policy& policy;
  kv::prefix_index index;

private:
  kv::namespace_id space_ = index.namespaces().enter({"m", "", "", 64, 1});
};

double hits(const workload& requests, std::uint64_t capacity,
            std::unique_ptr<kv::eviction_policy> policy, std::span<const stop_reason> stops = {},
            bool in_pieces = false) {
  tier cache{capacity, std::move(policy)};
  std::size_t total = 0;
  for (std::size_t at = 0; at < requests.size(); ++at) {
    total += cache.serve(requests[at], in_pieces);
    if (!stops.empty())
      cache.stop(requests[at], stops[at]);
  }
  return static_cast<double>(total);
}

double against_lru(const workload& requests, std::uint64_t capacity) {
  return hits(requests, capacity, kv::make_learned_policy()) /
         hits(requests, capacity, kv::make_lru_policy());
}

} // namespace

BOOST_AUTO_TEST_SUITE(policy_test)

BOOST_AUTO_TEST_CASE(the_default_policy_is_never_far_below_lru) {
  generator make;
  for (const auto& requests :
       {make.agent_loops(50, false), make.agent_loops(50, true), make.popular_documents(1000, 1),
        make.popular_documents(150, 0), make.two_turn_chats(20, 20), make.two_turn_chats(1, 150)})
    for (const std::uint64_t capacity : {976, 1953, 5859})
      BOOST_CHECK_GE(against_lru(requests, capacity), 0.98);
}

BOOST_AUTO_TEST_CASE(it_learns_what_lru_cannot) {
  generator make;
  BOOST_CHECK_GE(against_lru(make.agent_loops(50, true), 976), 2);
  BOOST_CHECK_GE(against_lru(make.popular_documents(1000, 1), 976), 1.1);
  BOOST_CHECK_GE(against_lru(make.two_turn_chats(1, 150), 976), 2);
}

BOOST_AUTO_TEST_CASE(it_keeps_the_chains_whose_turns_come_quickly) {
  BOOST_CHECK_GE(against_lru(generator{}.pausing_agents(true).requests, 500), 1.75);
}

BOOST_AUTO_TEST_CASE(it_learns_from_why_answers_stop) {
  const auto [requests, stops] = generator{}.pausing_agents(false);
  for (const bool in_pieces : {false, true})
    BOOST_CHECK_GE(hits(requests, 500, kv::make_learned_policy(), stops, in_pieces) /
                       hits(requests, 500, kv::make_learned_policy(), {}, in_pieces),
                   1.4);
}

BOOST_AUTO_TEST_CASE(stop_reasons_that_say_nothing_cost_little) {
  auto [requests, stops] = generator{}.pausing_agents(true);
  std::minstd_rand random{1};
  // One of these values is beyond the reasons that there are.
  for (auto& why : stops)
    why = static_cast<stop_reason>(random() % 6);
  BOOST_CHECK_GE(hits(requests, 500, kv::make_learned_policy(), stops) /
                     hits(requests, 500, kv::make_learned_policy()),
                 0.98);
}

BOOST_AUTO_TEST_CASE(a_stop_may_name_absent_blocks_or_none) {
  const auto requests = generator{}.two_turn_chats(1, 5);
  for (const auto make : {kv::make_lru_policy, kv::make_learned_policy}) {
    tier cache{100, make()};
    cache.stop({}, stop_reason::length);
    for (std::size_t at = 0; at + 1 < requests.size(); at += 2) {
      cache.serve(requests[at]);
      cache.stop(requests[at + 1], stop_reason::aborted);
    }
    must(cache.index.audit({}));
  }
}

BOOST_AUTO_TEST_CASE(the_victim_has_the_lowest_rank_of_a_few_leaves) {
  const auto requests = generator{}.pausing_agents(true).requests;
  for (const auto make : {kv::make_lru_policy, kv::make_learned_policy}) {
    tier cache{500, make()};
    for (std::size_t at = 0; at < 1000; ++at) {
      cache.serve(requests[at]);
      std::vector<bool> is_parent(cache.index.id_limit());
      cache.index.each_block(
          [&](block_id block) { is_parent[cache.index.parent_of(block)] = true; });
      auto lowest = UINT64_MAX;
      cache.index.each_block([&](block_id block) {
        if (!is_parent[block])
          lowest = std::min(lowest, cache.policy.rank(block));
      });
      BOOST_REQUIRE_EQUAL(cache.policy.rank(cache.index.victim().value()), lowest);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
