#include <support/checks.hpp>

#include <towpath/core/log_level.hpp>
#include <towpath/simulator/node_parts.hpp>
#include <towpath/simulator/scripted_actor.hpp>
#include <towpath/simulator/simulated_cluster.hpp>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

namespace towpath::test {
namespace {

using namespace simulator;

/// The ids of a request's blocks.
using prompt = std::vector<std::uint32_t>;

prompt continued(prompt start, std::uint32_t first, std::size_t count) {
  while (count-- != 0)
    start.push_back(first++);
  return start;
}

/// Nodes with a client each, whose loads are checked byte by byte.
class cache_cluster {
public:
  cache_cluster(std::uint64_t seed, std::size_t nodes, const node_config& config,
                std::uint32_t block_bytes = 64)
      : run{seed}, cluster{must(simulated_cluster::spawn(run, nodes, config))},
        model_{"m", "r", dtype::u8, 1, {{1, block_bytes, 0}}} {
    set_log_level(log_level::off);
    run.trace_notes_only();
    run.faults().delay = seed % 2 == 0 ? 0 : 0.3;
    run.faults().longest_delay = 2ms;
    converge();
    for (std::size_t at = 0; at < nodes; ++at)
      clients_.push_back(must(process_.spawn_kv_client(cluster.address(at), model_)));
  }

  std::size_t store(std::size_t at, const prompt& ids, const std::string& tenant = {}) {
    auto bytes = bytes_of(ids);
    return call(at, kv_verb::store, ids, tenant, bytes);
  }

  std::size_t load(std::size_t at, const prompt& ids, const std::string& tenant = {}) {
    std::vector<std::uint8_t> bytes(ids.size() * model_.block_bytes());
    const auto blocks = call(at, kv_verb::load, ids, tenant, bytes);
    bytes.resize(blocks * model_.block_bytes());
    BOOST_REQUIRE(bytes ==
                  bytes_of({ids.begin(), ids.begin() + static_cast<std::ptrdiff_t>(blocks)}));
    return blocks;
  }

  /// The share of the prompts' blocks that a node's client gets.
  double hits(std::size_t at, const std::vector<prompt>& prompts, const std::string& tenant = {}) {
    double found = 0;
    double asked = 0;
    for (const auto& each : prompts) {
      found += static_cast<double>(load(at, each, tenant));
      asked += static_cast<double>(each.size());
    }
    return found / asked;
  }

  /// Deals the prompts to the nodes in turn, and returns the hits.
  std::size_t serve(const std::vector<prompt>& prompts) {
    std::size_t found = 0;
    for (std::size_t at = 0; at < prompts.size(); ++at) {
      found += load(at % cluster.size(), prompts[at]);
      store(at % cluster.size(), prompts[at]);
      must(run.run_for(10ms));
    }
    return found;
  }

  void hand_over(std::size_t at, duration timeout = 30s) {
    bool done = false;
    cluster.node(at).hand_over(timeout, [&done] { done = true; });
    must(run.run_until([&done] { return done; }, timeout + 1s));
  }

  void converge() {
    must(run.run_until([this] { return cluster.has_converged(); }, 1min));
    must(run.run_for(200ms));
  }

  cache_stats stats(std::size_t at) const { return cluster.node(at).internals().leader()->stats(); }

  simulation run;
  simulated_cluster cluster;

private:
  std::vector<std::uint8_t> bytes_of(const prompt& ids) const {
    std::vector<std::uint8_t> bytes;
    for (const auto id : ids) {
      bytes.insert(bytes.end(), model_.block_bytes(), static_cast<std::uint8_t>(id * 37));
      std::memcpy(&bytes[bytes.size() - sizeof id], &id, sizeof id);
    }
    return bytes;
  }

  std::size_t call(std::size_t at, kv_verb verb, const prompt& ids, const std::string& tenant,
                   std::vector<std::uint8_t>& bytes) {
    const auto view = tensor_view::contiguous(bytes.data(), dtype::u8,
                                              {1, std::ssize(ids), model_.layers[0].key_size});
    const msg::kv_request request{{verb, must(kv_keys::from_tokens(model_, ids, {tenant})),
                                   must(kv_tensors::dense({{view}}))}};
    return must(must(caller_.wait_for<msg::kv_reply>(run, clients_[at], request)).outcome).blocks;
  }

  kv_model model_;
  simulated_process process_ = cluster.add_process();
  scripted_actor caller_{run, process_.id()};
  std::vector<kv_client_actor> clients_;
};

std::vector<prompt> prompts_after(const prompt& shared, std::uint32_t count, std::size_t blocks,
                                  std::uint32_t first = 1000) {
  std::vector<prompt> all;
  all.reserve(count);
  for (std::uint32_t at = 0; at < count; ++at)
    all.push_back(continued(shared, first + at * 100, blocks));
  return all;
}

std::vector<prompt> read_trace(const std::filesystem::path& path) {
  std::vector<prompt> requests;
  std::ifstream file{path};
  for (std::string line; std::getline(file, line);) {
    std::istringstream list{line.substr(line.find('['))};
    auto& ids = requests.emplace_back();
    char separator = 0;
    for (std::uint32_t id = 0; list >> separator >> id;)
      ids.push_back(id);
  }
  return requests;
}

constexpr std::uint64_t seeds = 4;

} // namespace

BOOST_AUTO_TEST_SUITE(placement_test)

BOOST_AUTO_TEST_CASE(losing_any_node_of_three_leaves_most_hits_of_a_shared_prompt) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    cache_cluster nodes{seed, 3, {.memory = 65536}};
    const auto chats = prompts_after(continued({}, 1, 8), 30, 8);
    nodes.serve(chats);
    const auto lost = seed % 3;
    nodes.run.kill(nodes.cluster.node(lost).process());
    nodes.converge();
    const auto asked = (lost + 1) % 3;
    const auto before = nodes.stats(asked).lookups;
    BOOST_TEST(nodes.hits(asked, chats) >= 0.8);
    const auto reason = static_cast<std::size_t>(miss_reason::holder_lost);
    BOOST_TEST(nodes.stats(asked).lookups.missed[reason] - before.missed[reason] == 10U * 8);
  }
}

BOOST_AUTO_TEST_CASE(a_conversation_gains_no_copy_and_a_shared_prompt_loses_them_when_it_cools) {
  cache_cluster nodes{1, 3, {.memory = 65536}};
  const auto blocks = [&nodes] {
    return nodes.stats(0).tiers[0].blocks + nodes.stats(1).tiers[0].blocks +
           nodes.stats(2).tiers[0].blocks;
  };
  std::vector<prompt> turns;
  for (std::size_t turn = 1; turn <= 20; ++turn)
    turns.push_back(continued({}, 500, 2 * turn));
  nodes.serve(turns);
  BOOST_TEST(blocks() == 40U);

  const auto chats = prompts_after(continued({}, 1, 8), 12, 1);
  nodes.serve(chats);
  BOOST_TEST(blocks() == 40U + 3 * 8 + 12);
  for (int minute = 0; minute < 7; ++minute) {
    must(nodes.run.run_for(1min));
    nodes.load(1, chats[1]);
  }
  BOOST_TEST(blocks() == 40U + 3 * 8 + 12);
  must(nodes.run.run_for(6min));
  BOOST_TEST(blocks() == 40U + 8 + 12);
  BOOST_TEST(nodes.hits(2, chats) == 1);
}

BOOST_AUTO_TEST_CASE(one_prompt_that_all_nodes_keep_loading_gains_copies) {
  cache_cluster nodes{1, 3, {.memory = 65536}};
  nodes.serve(std::vector(15, continued({}, 1, 8)));
  nodes.run.kill(nodes.cluster.node(0).process());
  nodes.converge();
  BOOST_TEST(nodes.load(1, continued({}, 1, 8)) == 8U);
}

BOOST_AUTO_TEST_CASE(a_rolling_restart_of_a_half_full_cluster_keeps_its_hits) {
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    const auto count = 2 + static_cast<std::uint32_t>(seed / 2);
    cache_cluster nodes{seed, count, {.memory = 256 * 64}};
    const auto chats = prompts_after({}, count * 16, 8);
    nodes.serve(chats);
    for (std::size_t at = 0; at < count; ++at) {
      nodes.hand_over(at);
      must(nodes.cluster.restart(at));
      nodes.converge();
    }
    BOOST_TEST(nodes.hits(0, chats) == 1);
  }
}

BOOST_AUTO_TEST_CASE(with_too_little_room_the_most_valuable_blocks_are_handed_over) {
  for (const auto* policy : {"lru", "learned"}) {
    cache_cluster nodes{2, 2, {.memory = 128 * 64, .policy = policy}};
    const auto old = prompts_after({}, 7, 8, 1000);
    const auto recent = prompts_after({}, 7, 8, 5000);
    const auto members = prompts_after({}, 9, 8, 9000);
    for (const auto* some : {&old, &recent, &members})
      for (const auto& each : *some) {
        nodes.store(some == &members ? 1 : 0, each);
        must(nodes.run.run_for(10ms));
      }
    nodes.hand_over(0);
    nodes.run.kill(nodes.cluster.node(0).process());
    nodes.converge();
    BOOST_TEST((nodes.hits(1, recent) == 1 && nodes.hits(1, members) == 1));
  }
}

BOOST_AUTO_TEST_CASE(a_frozen_member_costs_a_stop_and_a_store_no_more_than_their_limits) {
  cache_cluster nodes{2, 2, {.memory = 64 * 64}};
  nodes.run.freeze(nodes.cluster.node(1).process());
  auto began = nodes.run.now();
  for (const auto& each : prompts_after({}, 24, 8))
    BOOST_TEST(nodes.store(0, each) == 8U);
  BOOST_CHECK(nodes.run.now() - began <= 1500ms);
  began = nodes.run.now();
  nodes.hand_over(0, 300ms);
  BOOST_CHECK(nodes.run.now() - began <= 300ms);
}

BOOST_AUTO_TEST_CASE(one_writer_keeps_48_mib_in_two_nodes_of_32_and_then_the_newest) {
  for (std::uint64_t seed = 0; seed < 2; ++seed) {
    cache_cluster nodes{seed, 2, {.memory = 32 * mib, .policy = seed == 0 ? "lru" : ""}, 256 * kib};
    auto chats = prompts_after({}, 24, 8);
    const auto write = [&nodes](const std::vector<prompt>& prompts) {
      for (const auto& each : prompts) {
        nodes.store(0, each);
        must(nodes.run.run_for(10ms));
      }
    };
    write(chats);
    BOOST_TEST(nodes.hits(0, chats) == 1);
    if (seed != 0)
      continue;
    write(chats = prompts_after({}, 72, 8, 10000));
    BOOST_TEST(nodes.hits(0, {chats.end() - 24, chats.end()}) >= 0.95);
  }
}

BOOST_AUTO_TEST_CASE(a_tenant_keeps_its_blocks_on_every_node_through_a_burst) {
  for (const auto* policy : {"lru", "learned"}) {
    node_config config{.memory = 128 * 64, .policy = policy};
    config.quotas["memory"].each = 64 * 64;
    cache_cluster nodes{1, 2, config};
    const auto quiet = prompts_after({}, 16, 8);
    for (std::size_t at = 0; at < quiet.size(); ++at)
      nodes.store(at % 2, quiet[at], "quiet");
    for (const auto& each : prompts_after({}, 100, 8))
      BOOST_REQUIRE(nodes.store(0, each, "loud") == 8);
    BOOST_TEST(nodes.hits(1, quiet, "quiet") == 1);
  }
}

BOOST_AUTO_TEST_CASE(no_block_outlives_a_purge_by_being_handed_over) {
  for (std::uint64_t seed = 1; seed < 60; seed += 2) {
    cache_cluster nodes{seed, 2, {.memory = 256 * 64}};
    const auto chats = prompts_after({}, 16, 8);
    for (const auto& each : chats)
      nodes.store(0, each);
    // The receiver purges first, as when the purge was asked of it, and the sender a moment later.
    const scripted_actor admin{nodes.run, {}};
    const auto purge = [&](std::size_t at) {
      const auto& leader = nodes.cluster.node(at).internals().actors->leader;
      must(must(admin.wait_for<msg::purged>(nodes.run, leader, msg::purge{})).counts);
    };
    nodes.cluster.node(0).hand_over(10s, [] {});
    for (const std::size_t at : {1, 0}) {
      must(nodes.run.run_for(nodes.run.random_time(20ms)));
      purge(at);
    }
    must(nodes.run.run_for(1s));
    BOOST_TEST(nodes.hits(1, chats) == 0, "seed " << seed);
  }
}

BOOST_AUTO_TEST_SUITE_END()

// It takes minutes, since the whole index is audited after every step, so only `scripts/test soak`
// asks for it.
BOOST_AUTO_TEST_SUITE(traced_cluster_test, *boost::unit_test::disabled())

BOOST_AUTO_TEST_CASE(three_nodes_get_nearly_the_hits_of_one_as_large) {
  const auto requests = read_trace(TOWPATH_TRACES "/conversation_trace.jsonl");
  if (requests.empty()) {
    std::cout << "SKIPPED traced_cluster_test: the conversation trace is not in ../shared\n";
    return;
  }
  const auto pooled = cache_cluster{2, 3, {.memory = 1953 * 64}}.serve(requests);
  const auto alone = cache_cluster{2, 1, {.memory = 3 * 1953 * 64}}.serve(requests);
  std::cout << "three nodes: " << pooled << " hits; one: " << alone << '\n';
  BOOST_TEST(static_cast<double>(pooled) >= 0.95 * static_cast<double>(alone));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
