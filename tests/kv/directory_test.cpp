#include <support/checks.hpp>

#include <towpath/kv/directory/directory.hpp>
#include <towpath/kv/directory/holder_map.hpp>

#include <algorithm>
#include <random>
#include <set>

namespace towpath::test {
namespace {

using namespace kv;

/// Directories whose messages arrive in a seeded order. Node `i` has the incarnation `i + 1`.
struct cluster {
  struct node {
    std::set<block_key> held;
    std::unique_ptr<directory> state;
    std::map<std::size_t, channel_id> links;
    bool frozen = false;
  };

  cluster(std::size_t count, std::uint64_t seed, std::size_t slice = blocks_per_slice)
      : nodes(count), random(seed), keys(200) {
    for (auto& key : keys)
      std::ranges::generate(key.bytes, [this] { return static_cast<std::uint8_t>(random()); });
    for (std::size_t at = 0; at < count; ++at) {
      const auto& held = nodes[at].held;
      nodes[at].state = std::make_unique<directory>(
          incarnation{at + 1}, std::to_string(at),
          directory::holdings{
              [&held](const block_key& key) { return held.contains(key); },
              [this, &held](std::uint64_t& cursor, std::size_t rows, const auto& visit) {
                for (; rows != 0 && cursor < keys.size(); --rows, ++cursor)
                  if (held.contains(keys[cursor]))
                    visit(keys[cursor]);
                return cursor == keys.size();
              },
              [](const directory_message&) {}},
          slice);
      for (std::size_t other = 0; other < at; ++other)
        set_link(at, other, true);
    }
  }

  void set_link(std::size_t left, std::size_t right, bool up) {
    const channel_id link{++last_link};
    for (const auto& [self, other] : {std::pair{left, right}, {right, left}}) {
      auto& links = nodes[self].links;
      links.erase(other);
      if (up)
        links[other] = link;
      std::vector<member> members;
      members.reserve(links.size());
      for (const auto& [peer, id] : links)
        members.push_back({id, incarnation{peer + 1}, std::to_string(peer)});
      nodes[self].state->set_members(members, now);
    }
  }

  void toggle(std::size_t at, const block_key& key, miss_reason why = miss_reason::evicted) {
    const bool is_lost = nodes[at].held.erase(key) != 0;
    if (!is_lost)
      nodes[at].held.insert(key);
    const key_change change{key, is_lost ? why : miss_reason{}};
    nodes[at].state->announce({&change, 1}, now);
  }

  /// Returns whether there was a message to deliver.
  bool deliver_one() {
    for (auto& each : nodes) {
      if (!each.frozen && random() % 4 == 0)
        each.state->do_slice(now);
      each.state->advance(now);
      for (auto& message : each.state->take_outgoing())
        for (const auto& [peer, link] : each.links)
          if (link == message.link)
            wires[{peer, link}].push_back(message);
    }
    std::vector<decltype(wires)::iterator> ready;
    for (auto wire = wires.begin(); wire != wires.end(); ++wire)
      if (!wire->second.empty() && !nodes[wire->first.first].frozen)
        ready.push_back(wire);
    if (ready.empty())
      return false;
    auto& [to, queue] = *ready[random() % ready.size()];
    nodes[to.first].state->on_message(queue.front(), now);
    queue.pop_front();
    ++messages;
    return true;
  }

  void settle() {
    while (deliver_one()) {
    }
  }

  /// Whether a node's answer has exactly the keys of itself and of its members that run.
  bool locates_rightly(
      std::size_t at, const std::function<void()>& meanwhile = [] {}) {
    std::optional<locate_reply> found;
    nodes[at].state->locate(
        {.keys = keys, .timeout_ms = 30'000},
        [&](const locate_request&, locate_reply content, std::span<const miss_reason> why) {
          found = std::move(content);
          losses.assign(why.begin(), why.end());
        },
        now);
    meanwhile();
    for (settle(); !found; settle())
      now = nodes[at].state->next_wakeup();
    std::map<std::size_t, std::set<block_key>> named;
    for (const auto& run : found->runs)
      named[std::stoul(found->addresses[run.holder])].insert(keys.begin() + run.first,
                                                             keys.begin() + run.end);
    for (std::size_t other = 0; other < nodes.size(); ++other) {
      const bool counts = other == at || (nodes[at].links.contains(other) && !nodes[other].frozen);
      if (named[other] != (counts ? nodes[other].held : std::set<block_key>{}))
        return false;
    }
    return true;
  }

  std::vector<node> nodes;
  std::mt19937_64 random;
  std::vector<block_key> keys;
  std::map<std::pair<std::size_t, channel_id>, std::deque<peer_message>> wires;
  std::uint64_t last_link = 0;
  std::size_t messages = 0;
  /// Of the last `locates_rightly`.
  std::vector<miss_reason> losses;
  time_point now;
};

} // namespace

BOOST_AUTO_TEST_SUITE(directory_test)

BOOST_AUTO_TEST_CASE(each_key_has_one_shard_and_a_lookup_takes_one_round) {
  cluster all{4, 1};
  for (const auto& key : all.keys)
    all.toggle(0, key);
  bool announced = false;
  all.nodes[0].state->when_announced([&announced] { announced = true; }, all.now);
  BOOST_CHECK(!announced);
  all.settle();
  BOOST_CHECK(announced && all.locates_rightly(1));
  std::uint64_t entries = 0;
  for (const auto& each : all.nodes) {
    BOOST_TEST(each.state->entries() > 25);
    entries += each.state->entries();
  }
  // What the holder has of its own shard is also with the next in line.
  BOOST_TEST(entries == 200 + all.nodes[0].state->entries());
  all.messages = 0;
  BOOST_CHECK(all.locates_rightly(1));
  BOOST_TEST(all.messages == 2 * 3);
}

BOOST_AUTO_TEST_CASE(a_frozen_shard_costs_one_wait_and_only_its_own_blocks) {
  cluster all{3, 2};
  for (const auto& key : all.keys)
    all.toggle(all.random() % 3, key);
  all.settle();
  BOOST_CHECK(all.locates_rightly(0));
  all.nodes[2].frozen = true;
  BOOST_CHECK(all.locates_rightly(0) && all.locates_rightly(0));
  BOOST_CHECK(all.now == time_point{directory::answer_timeout});
}

BOOST_AUTO_TEST_CASE(a_link_that_is_replaced_during_a_lookup_costs_nothing) {
  cluster all{3, 3};
  all.toggle(1, all.keys[0]);
  BOOST_CHECK(all.locates_rightly(0, [&all] { all.set_link(0, 1, true); }));
}

BOOST_AUTO_TEST_CASE(answers_are_right_while_links_come_and_go) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    cluster all{4, seed, seed % 2 == 0 ? blocks_per_slice : 1 + seed};
    for (int step = 0; step < 60; ++step) {
      const auto at = all.random() % 4;
      for (int change = 0; change < 8; ++change)
        all.toggle(all.random() % 4, all.keys[all.random() % all.keys.size()]);
      all.settle();
      if (all.random() % 2 == 0)
        all.set_link(at, (at + 1 + all.random() % 3) % 4, all.random() % 4 != 0);
      for (auto some = all.random() % 6; some > 0; --some)
        all.deliver_one();
      BOOST_REQUIRE_MESSAGE(all.locates_rightly(all.random() % 4),
                            "seed " << seed << ", step " << step);
    }
  }
}

BOOST_AUTO_TEST_CASE(every_node_learns_why_each_key_was_lost_also_with_its_holder) {
  for (const std::size_t count : {2, 3, 5}) {
    cluster all{count, count};
    for (const auto& key : all.keys)
      all.toggle(count - 1, key);
    std::vector expected(all.keys.size(), miss_reason::holder_lost);
    for (std::size_t at = 0; at < 100; ++at)
      all.toggle(count - 1, all.keys[at], expected[at] = miss_reason_from(1 + all.random() % 3));
    all.settle();
    for (std::size_t other = 0; other + 1 < count; ++other)
      all.set_link(other, count - 1, false);
    // Once from the holders themselves, and once from the shards.
    for (int round = 0; round < 2; ++round, all.now += std::chrono::seconds{1}, all.settle())
      BOOST_CHECK(all.locates_rightly(0) && all.losses == expected);
  }
}

BOOST_AUTO_TEST_CASE(the_reasons_of_half_a_million_lost_keys_are_kept_as_their_table_grows) {
  constexpr int count = 500'000;
  lost_keys lost;
  std::mt19937_64 random{1};
  for (int at = 0; at < count; ++at)
    lost.add(random(), miss_reason_from(1 + at % 6));
  random.seed(1);
  int right = 0;
  for (int at = 0; at < count; ++at)
    right += lost.find(random()) == miss_reason_from(1 + at % 6) ? 1 : 0;
  int imagined = 0;
  for (int at = 0; at < count; ++at)
    imagined += lost.find(random()) != miss_reason::never_seen ? 1 : 0;
  BOOST_TEST(right > count * 0.99);
  BOOST_TEST(imagined < 10);
}

BOOST_AUTO_TEST_CASE(a_cover_is_the_whole_leading_run_and_prefers_the_own_node) {
  std::mt19937 random{3};
  const auto below = [&random](std::uint32_t limit) {
    return static_cast<std::uint32_t>(random() % limit);
  };
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<holder_run> runs;
    std::array<std::vector<bool>, 3> held;
    for (std::uint32_t holder = 0; holder < 3; ++holder) {
      const auto own = static_cast<std::ptrdiff_t>(runs.size());
      for (auto at = below(4); at < 30; at = runs.back().end + 1 + below(6))
        runs.push_back({holder, at, at + 1 + below(6)});
      held.at(holder) = held_flags({runs.begin() + own, runs.end()}, 40);
    }
    std::uint32_t next = 0;
    for (const auto& run : cover(runs, 0))
      for (; next < run.end; ++next)
        BOOST_REQUIRE(next >= run.first && held.at(run.holder)[next] &&
                      (run.holder == 0 || !held[0][next]));
    BOOST_REQUIRE(!held_flags(runs, 40)[next]);
  }
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
