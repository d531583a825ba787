#include <towpath/simulator/kv_scenario.hpp>

#include <towpath/core/units.hpp>
#include <towpath/simulator/kv_workload.hpp>
#include <towpath/simulator/node_parts.hpp>
#include <towpath/simulator/rogue_client.hpp>

namespace towpath::simulator {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t actions_per_run = 150;
constexpr auto longest_stall = 8s;

void hurt(simulation& run, simulated_node& node, const scripted_actor& admin, rogue_client& rogue) {
  const auto roll = run.random(75);
  if (roll < 5)
    freeze_for_a_while(run, node.process(), kv_workload::longest_freeze);
  else if (roll < 10)
    node.flip_a_bit();
  else if (roll < 12)
    node.crash_an_actor();
  else if (roll < 18)
    node.stall_a_tier(run.random_time(run.chance(0.5) ? longest_stall : 1s));
  else if (roll < 21)
    admin.ask<msg::purged>(node.internals().actors->leader,
                           msg::purge{{kv_workload::models().at(run.random(2)).name}},
                           [](const auto&) {});
  else
    rogue.send_garbage();
}

} // namespace

node_config kv_scenario_config(simulation& run) {
  const auto memory = 1024 + run.random(4096);
  node_config config{.memory = memory,
                     .policy = run.chance(0.5) ? "lru" : "",
                     .lease_timeout = 400ms,
                     .client_write_limit = memory / (1 + run.random(4)),
                     .ttl = run.chance(0.2) ? run.random_time(4s) : 0s};
  if (run.chance(0.2))
    config.quotas["memory"].each = std::max<std::uint64_t>(memory * (2 + run.random(2)) / 4, 1024);
  if (run.chance(0.3))
    return config;
  config.disk = {{"first"}, (64 + run.random(256)) * kib, run.chance(0.2)};
  if (run.chance(0.3)) {
    config.disk.directories.emplace_back("second");
    config.disk.size += 64 * kib;
  }
  if (run.chance(0.4))
    config.s3 = {"s3://simulated", (32 + run.random(256)) * kib};
  return config;
}

result<kv_scenario_counts> run_kv_scenario(simulation& run, simulated_node& node, bool with_gpus) {
  const bool has_slow_tiers = !node.internals().devices.empty();
  const auto clients = std::make_shared<kv_workload>(
      run,
      [node](const kv_model& model, kv_rank rank) mutable { return *node.connect(model, rank); },
      has_slow_tiers, with_gpus);
  clients->start();
  const scripted_actor admin{run, {}};
  std::optional<rogue_client> rogue{std::in_place, node};
  for (std::size_t done = 0; done < actions_per_run; ++done) {
    if (run.chance(0.925))
      clients->act();
    else
      hurt(run, node, admin, *rogue);
    // Often no time at all, so that actions race.
    if (run.chance(0.6))
      TOWPATH_CHECK(run.run_for(run.random_time(60ms)));
  }
  // Reads that a lookup began hold memory until their tier answers.
  TOWPATH_CHECK(run.run_for(has_slow_tiers ? 2 * longest_stall : 0s));
  rogue.reset();
  TOWPATH_CHECK(clients->finish());
  TOWPATH_CHECK(check_nothing_is_left(node));
  auto counts = clients->counts;
  if (const auto state = node.internals().leader())
    for (const auto& tier : state->stats().tiers) {
      counts.promoted_blocks += tier.counters ? tier.counters->read_blocks : 0;
      counts.damaged_blocks += tier.counters ? tier.counters->checksum_failures : 0;
    }
  return counts;
}

} // namespace towpath::simulator
