#include <support/checks.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log_level.hpp>
#include <towpath/simulator/expert_scenario.hpp>
#include <towpath/simulator/kv_scenario.hpp>
#include <towpath/simulator/relay_scenario.hpp>
#include <towpath/simulator/seeds.hpp>
#include <towpath/simulator/simulated_network.hpp>

#include <set>

namespace towpath::test {
namespace {

// Under the sanitizers a seed takes forty times as long.
#if defined(__SANITIZE_ADDRESS__)
constexpr std::size_t slowness = 4;
#else
constexpr std::size_t slowness = 1;
#endif

using namespace simulator;

enum class bug {
  /// The news that a peer has gone is lost.
  lost_close,
  /// A read reports its end, and copies once more afterwards.
  late_copy,
  /// A read that has failed halfway passes for whole.
  short_read,
};

/// A transport with one bug planted in it.
class buggy_transport final : public transport,
                              public transport_events,
                              public std::enable_shared_from_this<buggy_transport> {
public:
  buggy_transport(simulation& run, std::shared_ptr<transport> inner, bug planted)
      : run_(run), inner_(std::move(inner)), bug_(planted) {}

  void start(std::shared_ptr<transport_events> events) override {
    events_ = std::move(events);
    inner_->start(shared_from_this());
  }

  void stop() override {
    inner_->stop();
    events_ = nullptr;
  }

  result<invitation> invite() override { return inner_->invite(); }
  result<channel_id> dial(const channel_ticket& ticket) override { return inner_->dial(ticket); }
  void close(channel_id channel, const error& reason) override { inner_->close(channel, reason); }
  status send(channel_id channel, frame content) override {
    return inner_->send(channel, std::move(content));
  }

  result<transfer_report> transfer(channel_id channel, const transfer_request& request,
                                   const std::function<bool()>& stopped) override {
    auto report = inner_->transfer(channel, request, stopped);
    if (!report || request.direction == transfer_direction::write)
      return report;
    const auto& group = request.layout->groups.back();
    auto* first_byte = group.data + request.pages.back() * group.page_stride;
    if (bug_ == bug::late_copy && run_.chance(0.1))
      run_.after(1ms, [first_byte, value = *first_byte] { *first_byte = value; });
    if (bug_ == bug::short_read && run_.chance(0.1))
      *first_byte = ~*first_byte;
    return report;
  }

  result<exposure> expose(channel_id channel, const tensor_view& tensor) override {
    return inner_->expose(channel, tensor);
  }

  status pull(channel_id channel, const pull_request& request,
              const std::function<bool()>& stopped) override {
    return inner_->pull(channel, request, stopped);
  }

  void on_opened(channel_id channel) override { events_->on_opened(channel); }
  void on_frame(channel_id channel, frame content) override {
    events_->on_frame(channel, std::move(content));
  }

  void on_closed(channel_id channel, const error& reason) override {
    if (bug_ != bug::lost_close)
      events_->on_closed(channel, reason);
  }

private:
  simulation& run_;
  std::shared_ptr<transport> inner_;
  bug bug_;
  std::shared_ptr<transport_events> events_;
};

result<kv_scenario_counts> play(simulation& run, std::optional<bug> planted = std::nullopt) {
  set_log_level(log_level::off);
  run.draw_faults();
  const auto network = std::make_shared<simulated_network>(run);
  if (planted)
    network->wrap = [&run, planted](std::shared_ptr<transport> inner) {
      return std::make_shared<buggy_transport>(run, std::move(inner), *planted);
    };
  TOWPATH_TRY(node, simulated_node::spawn(network, run, kv_scenario_config(run)));
  return run_kv_scenario(run, node);
}

status hunt(bug planted) {
  return for_each_seed(50, [planted](simulation& run) -> status {
    TOWPATH_CHECK(play(run, planted));
    return {};
  });
}

std::vector<std::string> trace_of(std::uint64_t seed) {
  simulation run{seed};
  must(play(run));
  return run.trace();
}

} // namespace

BOOST_AUTO_TEST_SUITE(simulation_test)

BOOST_AUTO_TEST_CASE(the_production_actors_keep_every_promise) {
  kv_scenario_counts total;
  must(for_each_seed(100 / slowness, [&total](simulation& run) -> status {
    TOWPATH_TRY(counts, play(run));
    total.verified_blocks += counts.verified_blocks;
    total.timeouts += counts.timeouts;
    total.cancellations += counts.cancellations;
    total.other_errors += counts.other_errors;
    return {};
  }));
  BOOST_TEST_MESSAGE(total.verified_blocks << " blocks verified, " << total.timeouts
                                           << " timeouts, " << total.cancellations
                                           << " cancellations, " << total.other_errors
                                           << " other errors");
  BOOST_CHECK(total.verified_blocks > 0 && total.timeouts > 0 && total.cancellations > 0 &&
              total.other_errors > 0);
}

BOOST_AUTO_TEST_CASE(tiers_that_tear_stall_and_lose_power_keep_every_promise) {
  kv_scenario_counts total;
  set_log_level(log_level::off);
  must(for_each_seed(25 / slowness, [&total](simulation& run) -> status {
    run.draw_faults();
    auto config = kv_scenario_config(run);
    while (config.disk.directories.empty())
      config = kv_scenario_config(run);
    auto node = simulated_node::spawn(run, config);
    for (int life = 0; node && life < 3; ++life, node = node->restart(run.chance(0.5))) {
      TOWPATH_TRY(counts, run_kv_scenario(run, *node));
      total.promoted_blocks += counts.promoted_blocks;
      total.damaged_blocks += counts.damaged_blocks;
      total.flushes += counts.flushes;
    }
    TOWPATH_CHECK(node);
    return {};
  }));
  BOOST_TEST_MESSAGE(total.promoted_blocks << " blocks promoted, " << total.damaged_blocks
                                           << " damaged");
  BOOST_CHECK(total.promoted_blocks > 0 && total.damaged_blocks > 0 && total.flushes > 0);
}

BOOST_AUTO_TEST_CASE(the_relay_keeps_every_promise) {
  relay_scenario_counts total;
  set_log_level(log_level::off);
  must(for_each_seed(60 / slowness, [&total](simulation& run) -> status {
    run.draw_faults();
    TOWPATH_TRY(counts, run_relay_scenario(run));
    total.verified_gets += counts.verified_gets;
    total.failures += counts.failures;
    total.slot_gets += counts.slot_gets;
    return {};
  }));
  BOOST_TEST_MESSAGE(total.verified_gets << " gets verified, " << total.slot_gets << " by slots, "
                                         << total.failures << " failures");
  BOOST_CHECK(total.slot_gets > 0 && total.verified_gets > total.slot_gets && total.failures > 0);
}

BOOST_AUTO_TEST_CASE(tensors_on_a_gpu_that_is_late_and_fails_keep_every_promise) {
  std::size_t gets = 0;
  std::size_t blocks = 0;
  set_log_level(log_level::off);
  must(for_each_seed(40 / slowness, [&](simulation& run) -> status {
    run.draw_faults();
    if (run.seed() % 2 == 0) {
      TOWPATH_TRY(relayed, run_relay_scenario(run, true));
      gets += relayed.verified_gets;
      return {};
    }
    TOWPATH_TRY(node, simulated_node::spawn(run, kv_scenario_config(run)));
    TOWPATH_TRY(cached, run_kv_scenario(run, node, true));
    blocks += cached.verified_blocks;
    return {};
  }));
  BOOST_CHECK(gets > 0 && blocks > 0);
}

BOOST_AUTO_TEST_CASE(the_expert_router_and_its_hosts_keep_every_promise) {
  expert_scenario_counts total;
  set_log_level(log_level::off);
  must(for_each_seed(40 / slowness, [&total](simulation& run) -> status {
    run.draw_faults();
    TOWPATH_TRY(counts, run_expert_scenario(run));
    total = {total.verified_calls + counts.verified_calls, total.timeouts + counts.timeouts,
             total.retries + counts.retries, total.hedges + counts.hedges};
    return {};
  }));
  BOOST_TEST_MESSAGE(total.verified_calls << " calls verified, " << total.retries << " retries, "
                                          << total.hedges << " hedges");
  BOOST_CHECK(total.verified_calls > 0 && total.timeouts > 0 && total.retries > 0 &&
              total.hedges > 0);
}

BOOST_AUTO_TEST_CASE(one_seed_gives_one_trace_and_another_gives_another) {
  std::set<std::vector<std::string>> traces;
  for (std::uint64_t seed = 1; seed <= 5; ++seed) {
    const auto trace = trace_of(seed);
    BOOST_CHECK(trace == trace_of(seed));
    traces.insert(trace);
  }
  BOOST_CHECK_EQUAL(traces.size(), 5U);
}

BOOST_AUTO_TEST_CASE(planted_bugs_are_found_and_can_be_replayed) {
  BOOST_CHECK(fails(hunt(bug::lost_close), errc::internal, "nothing leaks"));
  BOOST_CHECK(fails(hunt(bug::late_copy), errc::internal, "ended means untouched"));
  BOOST_CHECK(fails(hunt(bug::short_read), errc::internal, "right bytes or none"));
  BOOST_CHECK(fails(hunt(bug::short_read), errc::internal, "replay it with: TOWPATH_SEED="));
}

BOOST_AUTO_TEST_CASE(time_is_simulated_and_stands_still_for_a_frozen_process) {
  simulation run{1};
  const auto process = run.new_process();
  const auto start = run.now();
  std::optional<time_point> ran;
  run.after(
      1h, [&] { ran = run.now(); }, process);
  run.freeze(process);
  BOOST_CHECK(fails(run.run_until([&ran] { return ran.has_value(); }, 24h), errc::timeout));
  run.thaw(process);
  must(run.run_for(1s));
  BOOST_CHECK(ran == start + 24h);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
