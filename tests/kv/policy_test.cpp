#include <support/checks.hpp>

#include <towpath/kv/leader/prefix_index.hpp>

#include <algorithm>
#include <cstring>
#include <random>

namespace towpath::test {
namespace {

using chain = std::vector<block_key>;
using workload = std::vector<chain>;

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

/// Loads and then stores each request, as the leader does.
double hits(const workload& requests, std::uint64_t capacity,
            std::unique_ptr<kv::eviction_policy> policy) {
  kv::prefix_index index{capacity * 64, std::move(policy)};
  const auto space = index.namespaces().enter({"m", "", "", 64, 1});
  std::ptrdiff_t total = 0;
  for (const auto& keys : requests) {
    auto blocks = index.find_all(keys);
    const auto found = std::ranges::find(blocks, no_block) - blocks.begin();
    total += found;
    for (const auto block : std::span{blocks}.first(found))
      index.hold(block);
    index.use({kv::use_kind::load, keys, blocks});
    for (std::size_t at = found; at < keys.size(); ++at) {
      if (!index.has_room(64))
        index.remove(index.victim().value());
      blocks[at] = index.insert(keys[at], space, {});
      index.adopt(blocks[at], at == 0 ? no_block : blocks[at - 1]);
    }
    index.use({kv::use_kind::store, keys, blocks});
    for (const auto block : blocks)
      index.drop(block);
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

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
