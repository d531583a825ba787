#include <support/checks.hpp>

#include <towpath/actors/credit_pool.hpp>
#include <towpath/core/log_level.hpp>
#include <towpath/kv/directory/directory_protocol.hpp>
#include <towpath/node/cluster/membership.hpp>
#include <towpath/simulator/cluster_scenario.hpp>
#include <towpath/simulator/kv_workload.hpp>
#include <towpath/simulator/node_parts.hpp>
#include <towpath/simulator/seeds.hpp>
#include <towpath/simulator/simulated_cluster.hpp>

#include <iostream>

namespace towpath::test {
namespace {

using namespace simulator;

/// A quiet cluster in which every node has stored prompts of its own, and a count of what the
/// leaders say to each other.
class measured_cluster {
public:
  static constexpr std::size_t prompt_blocks = 16;
  static constexpr std::size_t prompts_per_node = 4;

  explicit measured_cluster(std::size_t nodes) {
    set_log_level(log_level::off);
    run_.trace_notes_only();
    while (cluster_.size() < nodes)
      must(cluster_.add_node(config_));
    settle();
    for (std::size_t at = 0; at < nodes; ++at) {
      clients_.push_back(must(process_.spawn_kv_client(cluster_.address(at), model_)));
      for (std::size_t each = 0; each < prompts_per_node; ++each)
        BOOST_REQUIRE(call(at, kv_verb::store, at * prompts_per_node + each) == prompt_blocks);
    }
    cluster_.network().on_frame = [this](const frame& sent) {
      if (sent.kind != frame_kind::notice || sent.call != membership::first_service_topic)
        return;
      ++messages_;
      moved_entries_ += must(kv::decode_directory_message(sent.payload)).tags.size();
    };
  }

  /// Of a prompt that another node holds, once the asking node trusts the shards.
  double messages_per_lookup() {
    constexpr std::size_t lookups = 50;
    call(0, kv_verb::lookup, prompts_per_node);
    must(run_.run_for(1ms));
    messages_ = 0;
    for (std::size_t done = 0; done < lookups; ++done) {
      const auto number = prompts_per_node + run_.random((clients_.size() - 1) * prompts_per_node);
      BOOST_REQUIRE(call(0, kv_verb::lookup, number) == prompt_blocks);
    }
    must(run_.run_for(1ms));
    return static_cast<double>(messages_) / lookups;
  }

  double share_moved_by_a_join() {
    moved_entries_ = 0;
    must(cluster_.add_node(config_));
    settle();
    return static_cast<double>(moved_entries_) /
           static_cast<double>(clients_.size() * prompts_per_node * prompt_blocks);
  }

private:
  void settle() {
    for (int waited = 0; waited == 0 || !cluster_.has_converged(); ++waited) {
      BOOST_REQUIRE(waited < 200);
      must(run_.run_for(100ms));
    }
  }

  std::size_t call(std::size_t at, kv_verb verb, std::size_t number) {
    const std::vector tokens(prompt_blocks * model_.block_tokens, static_cast<token_id>(number));
    const auto keys = must(kv_keys::from_tokens(model_, tokens));
    block_buffer buffer{model_, {}, keys};
    const msg::kv_request request{{verb, keys, buffer.tensors()}};
    return must(must(caller_.wait_for<msg::kv_reply>(run_, clients_[at], request)).outcome).blocks;
  }

  simulation run_{1};
  node_config config_{.memory = 65536};
  kv_model model_ = kv_workload::models()[0];
  simulated_cluster cluster_ = must(simulated_cluster::spawn(run_, 0));
  simulated_process process_ = cluster_.add_process();
  scripted_actor caller_{run_, process_.id()};
  std::vector<kv_client_actor> clients_;
  std::size_t messages_ = 0;
  std::size_t moved_entries_ = 0;
};

void check_costs(std::size_t nodes) {
  measured_cluster cluster{nodes};
  const auto messages = cluster.messages_per_lookup();
  const auto share = cluster.share_moved_by_a_join();
  std::cout << nodes << " nodes: " << messages
            << " messages for a lookup of 16 blocks; a join moves " << 100 * share
            << "% of the directory\n";
  // A question and an answer for each block's shard, and a notice to the holder.
  BOOST_TEST(messages <= 2 * measured_cluster::prompt_blocks + 1);
  BOOST_TEST(share * static_cast<double>(nodes + 1) == 1, boost::test_tools::tolerance(0.6));
}

} // namespace

BOOST_AUTO_TEST_SUITE(simulated_cluster_test)

BOOST_AUTO_TEST_CASE(one_seed_gives_one_trace_of_a_whole_cluster) {
  set_log_level(log_level::off);
  const auto trace_of = [](std::uint64_t seed) {
    simulation run{seed};
    must(run_cluster_scenario(run));
    return run.trace();
  };
  const auto first = trace_of(1);
  BOOST_CHECK(first == trace_of(1));
  BOOST_CHECK(first != trace_of(2));
}

BOOST_AUTO_TEST_CASE(a_partition_splits_the_members_and_healing_joins_them_again) {
  set_log_level(log_level::off);
  must(for_each_seed(3, [](simulation& run) -> status {
    TOWPATH_TRY(cluster, simulated_cluster::spawn(run, 3));
    const auto is_whole = [&cluster] { return cluster.has_converged(); };
    TOWPATH_CHECK(run.run_until(is_whole, 10s));
    cluster.partition({cluster.node(2).process()});
    TOWPATH_CHECK(run.run_for(4s));
    BOOST_TEST(cluster.node(0).internals().leader()->stats().members == 2U);
    BOOST_TEST(cluster.node(2).internals().leader()->stats().members == 1U);
    cluster.heal();
    return run.run_until(is_whole, 10s);
  }));
}

BOOST_AUTO_TEST_CASE(a_remote_credit_returns_when_its_process_dies_and_not_while_it_hangs) {
  set_log_level(log_level::off);
  must(for_each_seed(10, [](simulation& run) -> status {
    run.faults().delay = 0.5;
    TOWPATH_TRY(cluster, simulated_cluster::spawn(run, 1));
    TOWPATH_TRY(pool, spawn_credit_pool(run.system(), {.capacity = 1}));
    cluster.node(0).share_credit_pool("slots", pool);
    const auto acquire = [&](const simulated_process& from) {
      const auto remote = from.spawn_remote_credit_pool(cluster.address(0), "slots");
      const scripted_actor holder{run, from.id()};
      // The check holds both, since either would give the credit back as it ended.
      run.add_check("they live", [remote, holder] { return status{}; });
      return must(holder.wait_for<msg::acquired>(run, remote, msg::acquire_credit{})).outcome;
    };
    const auto first = cluster.add_process();
    TOWPATH_CHECK(acquire(first));
    run.freeze(first.id());
    BOOST_TEST(fails(acquire(cluster.add_process()), errc::timeout));
    run.kill(first.id());
    TOWPATH_CHECK(acquire(cluster.add_process()));
    return {};
  }));
}

BOOST_AUTO_TEST_CASE(lookups_and_joins_cost_little_at_24_nodes) {
  check_costs(24);
}

BOOST_AUTO_TEST_SUITE_END()

// It takes minutes, so only `scripts/test soak` asks for it.
BOOST_AUTO_TEST_SUITE(large_cluster_test, *boost::unit_test::disabled())

BOOST_AUTO_TEST_CASE(lookups_and_joins_cost_little_at_256_nodes) {
  check_costs(256);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
