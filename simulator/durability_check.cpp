#include <towpath/simulator/durability_check.hpp>

#include <towpath/simulator/block_buffer.hpp>
#include <towpath/simulator/node_parts.hpp>
#include <towpath/simulator/scripted_actor.hpp>

namespace towpath::simulator {
namespace {

using namespace std::chrono_literals;

// Six blocks of 896 bytes are more than any node's memory holds, and less than any disk does.
const kv_model model{"durable", "1", dtype::u8, 1, {{1, 448, 448}}};
constexpr token_id blocks_per_tenant = 3;
constexpr int max_tries = 10;

class durability_check {
public:
  durability_check(simulation& run, simulated_cluster cluster, cluster_scenario_counts& counts)
      : run_(run), cluster_(std::move(cluster)), counts_(counts), process_(cluster_.add_process()),
        caller_(run, process_.id()), at_(run.random(cluster_.size())) {}

  status play() {
    // This makes room on the disk, and leaves a purge that must never take a later block.
    maybe_jump_clock();
    TOWPATH_CHECK(purge({}, run_.random(cluster_.size())));
    maybe_jump_clock();
    TOWPATH_CHECK(store_and_flush());
    if (run_.chance(0.5)) {
      TOWPATH_CHECK(run_.run_for(1s));
      maybe_jump_clock();
    }
    const bool is_away = run_.chance(0.5);
    if (is_away) {
      run_.kill(cluster_.node(at_).process());
      TOWPATH_CHECK(run_.run_for(1s));
    }
    TOWPATH_CHECK(purge({.tenant = "purged"}, (at_ + 1) % cluster_.size()));
    TOWPATH_CHECK(cluster_.restart(at_, true));
    TOWPATH_CHECK(run_.run_until([this] { return cluster_.has_converged(); }, 2min));
    TOWPATH_CHECK(run_.run_for(6s));
    return check_blocks();
  }

private:
  void maybe_jump_clock() {
    if (run_.chance(0.4))
      cluster_.node(at_).internals().jump_clock();
  }

  /// A tier that has failed before may need more than one try.
  status purge(const purge_filter& filter, std::size_t asked) {
    for (int tries = 1;; ++tries) {
      TOWPATH_TRY(reply, caller_.wait_for<msg::purge_reply>(
                             run_, process_.spawn_remote_node(cluster_.address(asked)),
                             msg::purge_request{filter, 50s}));
      if (reply.counts)
        return {};
      if (tries == max_tries)
        return about("the cluster converges: a purge keeps failing", reply.counts.error());
      TOWPATH_CHECK(run_.run_for(5s));
    }
  }

  static kv_keys keys_of(const char* tenant, token_id number) {
    return *kv_keys::from_tokens(model, std::vector{number}, {.salt = tenant});
  }

  result<kv_outcome> call(const kv_client_actor& client, const kv_call& wanted) {
    TOWPATH_TRY(reply, caller_.wait_for<msg::kv_reply>(run_, client, msg::kv_request{wanted}));
    return reply.outcome;
  }

  /// Does what a flush that fails says to do.
  status store_and_flush() {
    TOWPATH_TRY(client, process_.spawn_kv_client(cluster_.address(at_), model));
    for (int tries = 1;; ++tries) {
      if (tries < 3 && run_.chance(0.6))
        cluster_.node(at_).stall_a_tier(run_.random_time(4s));
      bool has_all = true;
      for (token_id number = 0; number < blocks_per_tenant; ++number)
        for (const auto* tenant : {"kept", "purged"}) {
          const auto keys = keys_of(tenant, number);
          auto& buffer = buffers_.emplace_back(model, kv_rank{}, keys);
          buffer.fill();
          const auto stored = call(client, {kv_verb::store, keys, buffer.tensors()});
          has_all = has_all && stored && stored->refused == 0;
        }
      const auto flushed = call(client, {kv_verb::flush});
      if (flushed && has_all)
        return {};
      if (tries == max_tries)
        return fail(errc::internal, "the cluster converges: stores or flushes keep failing: {}",
                    flushed.error().message);
      if (flushed.error().message.find("not durable") != std::string::npos)
        ++counts_.reported_losses;
      TOWPATH_CHECK(run_.run_for(5s));
    }
  }

  status check_blocks() {
    TOWPATH_TRY(client, process_.spawn_kv_client(cluster_.address(at_), model));
    for (token_id number = 0; number < blocks_per_tenant; ++number) {
      const auto keys = keys_of("kept", number);
      auto& buffer = buffers_.emplace_back(model, kv_rank{}, keys);
      TOWPATH_TRY(loaded, call(client, {kv_verb::load, keys, buffer.tensors()}));
      if (loaded.blocks != 1 || !buffer.has_blocks(1))
        return fail(errc::internal, "reports are true: a block that a flush covered is gone");
      TOWPATH_TRY(found, call(client, {kv_verb::lookup, keys_of("purged", number)}));
      if (found.blocks != 0)
        return fail(errc::internal, "reports are true: a purged block is back after a crash");
      ++counts_.durable_blocks;
    }
    return {};
  }

  simulation& run_;
  simulated_cluster cluster_;
  cluster_scenario_counts& counts_;
  simulated_process process_;
  scripted_actor caller_;
  std::size_t at_;
  std::deque<block_buffer> buffers_;
};

} // namespace

status check_durability(simulation& run, simulated_cluster cluster,
                        cluster_scenario_counts& counts) {
  return durability_check{run, std::move(cluster), counts}.play();
}

} // namespace towpath::simulator
