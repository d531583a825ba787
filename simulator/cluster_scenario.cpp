#include <towpath/simulator/cluster_scenario.hpp>

#include <towpath/core/text.hpp>
#include <towpath/simulator/bystanders.hpp>
#include <towpath/simulator/durability_check.hpp>
#include <towpath/simulator/expert_workload.hpp>
#include <towpath/simulator/kv_workload.hpp>
#include <towpath/simulator/rogue_client.hpp>
#include <towpath/simulator/simulated_cluster.hpp>

namespace towpath::simulator {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t actions_per_run = 250;
constexpr std::size_t max_nodes = 6;
constexpr int rogue_frames_at_once = 8;
// Longer than a member may be silent, so that some are dropped and some are not.
constexpr duration longest_freeze = 5s;
constexpr duration longest_stall = 4s;
// A slow tier that has failed may wait half a minute before it is tried again.
constexpr duration time_to_converge = 2min;

enum class fault {
  freeze,
  crash,
  restart,
  stop,
  partition,
  heal,
  join,
  purge,
  bug,
  damage,
  stall,
  clock,
  garbage
};
constexpr std::size_t fault_kinds = static_cast<std::size_t>(fault::garbage) + 1;

bool has_all_nodes(const simulated_cluster& cluster) {
  for (std::size_t at = 0; at < cluster.size(); ++at)
    if (!cluster.node(at).alive())
      return false;
  return cluster.has_converged();
}

/// Nothing that a peer sends may end one of a node's actors.
status check_no_crash(const simulated_cluster& cluster) {
  for (std::size_t at = 0; at < cluster.size(); ++at)
    if (cluster.node(at).internals().has_crashed_unprovoked())
      return fail(errc::internal, "an actor of {} has crashed", cluster.address(at));
  return {};
}

class scenario {
public:
  scenario(simulation& run, node_config config, simulated_cluster cluster)
      : run_(run), config_(std::move(config)), cluster_(std::move(cluster)),
        admin_process_(cluster_.add_process()), admin_(run, admin_process_.id()) {}

  result<cluster_scenario_counts> play() {
    TOWPATH_CHECK(run_.run_until([this] { return cluster_.has_converged(); }, time_to_converge));
    clients_ =
        std::make_shared<kv_workload>(run_, std::bind_front(connect, std::ref(run_), cluster_),
                                      !config_.disk.directories.empty(), false);
    clients_->history = history_;
    clients_->start();
    bystanders_->start();
    run_.add_check("closed by default", [cluster = cluster_] { return check_no_crash(cluster); });
    // This never fails. It only notes, after each step, that the purges under way have lost a node.
    run_.add_check("purges under way", [cluster = cluster_, whole = purges_of_all_] {
      if (!whole->empty() && !has_all_nodes(cluster))
        whole->clear();
      return status{};
    });
    if (!config_.experts.checkpoint.empty()) {
      TOWPATH_TRY(router, admin_process_.spawn_expert_router({{cluster_.address(0)}}));
      experts_ = std::make_shared<expert_workload>(run_, router, admin_process_.id());
      experts_->start();
    }
    TOWPATH_CHECK(suffer());
    TOWPATH_CHECK(recover());
    TOWPATH_CHECK(run_.run_until([this] { return bystanders_->is_idle(); }, time_to_converge));
    TOWPATH_CHECK(clients_->finish());
    counts_.loads_after_a_purge = history_->loads_after_a_purge();
    counts_.calls_beside_a_fault = bystanders_->calls_beside_a_fault();
    counts_.kv = clients_->counts;
    for (std::size_t at = 0; at < cluster_.size(); ++at)
      if (const auto leader = cluster_.node(at).internals().leader())
        counts_.placed_blocks += leader->stats().placement.received_blocks;
    TOWPATH_CHECK(eventually([this] { return check_leases(); }));
    TOWPATH_CHECK(eventually([this] { return check_directory(); }));
    if (experts_)
      TOWPATH_CHECK(eventually([this] { return check_experts(); }));
    TOWPATH_CHECK(check_purge());
    // A filter keeps blocks off the disk, whatever a flush says.
    if (!config_.disk.directories.empty() && !config_.disk.only_reused)
      TOWPATH_CHECK(check_durability(run_, cluster_, counts_));
    return counts_;
  }

private:
  /// A client knows a few nodes, in an order of its own.
  static simulated_client connect(simulation& run, simulated_cluster& cluster,
                                  const kv_model& model, kv_rank rank) {
    std::vector<std::string> addresses(1 + run.random(std::min<std::size_t>(cluster.size(), 3)));
    auto next = run.random(cluster.size());
    for (auto& each : addresses)
      each = cluster.address(next++ % cluster.size());
    const auto process = cluster.add_process();
    const kv_cache_options options{.require = run.chance(0.5) ? "tcp" : "", .rank = rank};
    return {*process.spawn_kv_client(join(addresses, ","), model, options), process.id()};
  }

  status suffer() {
    run_.draw_faults();
    run_.faults().loss = run_.chance(0.4) ? 0 : static_cast<double>(1 + run_.random(20)) / 1000;
    const auto fault_share = static_cast<double>(1 + run_.random(15)) / 100;
    std::vector<fault> urn{fault::heal};
    for (std::size_t kind = 0; kind < fault_kinds; ++kind)
      urn.insert(urn.end(), run_.random(4), static_cast<fault>(kind));
    const auto longest_pause = 20ms + run_.random_time(200ms);
    for (std::size_t done = 0; done < actions_per_run; ++done) {
      if (run_.chance(fault_share))
        TOWPATH_CHECK(inject(urn[run_.random(urn.size())]));
      else if (experts_ && run_.chance(0.2))
        experts_->submit(run_.random_time(3s));
      else if (run_.chance(0.15))
        bystanders_->act();
      else
        clients_->act();
      // Often no time at all, so that actions race.
      if (run_.chance(0.6))
        TOWPATH_CHECK(run_.run_for(run_.random_time(longest_pause)));
    }
    rogue_.reset();
    *has_faults_ = false;
    return {};
  }

  status inject(fault kind) {
    const auto at = run_.random(cluster_.size());
    auto node = cluster_.node(at);
    switch (kind) {
    case fault::freeze:
      freeze_for_a_while(run_, node.process(), longest_freeze);
      break;
    case fault::crash:
      run_.kill(node.process());
      break;
    case fault::restart:
      return restart(at);
    case fault::stop:
      stop(node);
      break;
    case fault::partition:
      partition();
      break;
    case fault::heal:
      cluster_.heal();
      break;
    case fault::join:
      if (cluster_.size() < max_nodes)
        TOWPATH_CHECK(cluster_.add_node(config_));
      break;
    case fault::purge:
      purge(at);
      break;
    case fault::bug:
      node.crash_an_actor();
      break;
    case fault::damage:
      node.flip_a_bit();
      break;
    case fault::stall:
      node.stall_a_tier(run_.random_time(longest_stall));
      break;
    case fault::clock:
      ++counts_.clock_jumps;
      node.internals().jump_clock();
      break;
    case fault::garbage:
      return send_garbage(node);
    }
    return {};
  }

  /// A node that is still handing over when the faults end stays up.
  void stop(simulated_node node) {
    node.hand_over(run_.random_time(longest_freeze),
                   [&run = run_, process = node.process(), active = has_faults_] {
                     run.after({}, [&run, process, active] {
                       if (*active)
                         run.kill(process);
                     });
                   });
  }

  /// The last rogue stays, with all that it holds, until the next one comes.
  status send_garbage(const simulated_node& node) {
    rogue_.emplace(node, static_cast<rogue_client::target>(run_.random(3)));
    TOWPATH_CHECK(run_.run_for(3 * run_.faults().longest_delay + 1ms));
    for (int sent = 0; sent < rogue_frames_at_once; ++sent)
      counts_.rogue_frames += rogue_->send_garbage() ? 1 : 0;
    return {};
  }

  /// A node that is away catches up later, so only a purge that all were there for is held to its
  /// word at once. A loss can take a node away for too short a time to be seen.
  void purge(std::size_t at) {
    const auto& model = any_model().name;
    const auto number = history_->begin_purge(model);
    if (run_.faults().loss == 0 && has_all_nodes(cluster_))
      purges_of_all_->insert(number);
    admin_.ask<msg::purge_reply>(
        admin_process_.spawn_remote_node(cluster_.address(at)), msg::purge_request{{model}, 10s},
        [history = history_, whole = purges_of_all_, number](const result<msg::purge_reply>& got) {
          if (whole->erase(number) != 0 && got && got->counts)
            history->confirm_purge(number);
        });
  }

  const kv_model& any_model() { return kv_workload::models().at(run_.random(2)); }

  status restart(std::size_t at) {
    ++counts_.restarts;
    return cluster_.restart(at, run_.chance(0.3));
  }

  /// Process ids are dense, so this takes nodes and clients alike.
  void partition() {
    ++counts_.partitions;
    std::vector<process_id> side;
    const auto count = static_cast<std::size_t>(run_.new_process());
    for (std::size_t process = 1; process < count; ++process)
      if (run_.chance(0.35))
        side.push_back(process_id{process});
    cluster_.partition(side);
  }

  /// Frames are still late, so that the checks after this meet races too.
  status recover() {
    run_.faults().error = run_.faults().loss = 0;
    cluster_.heal();
    TOWPATH_CHECK(run_.run_for(longest_freeze + 1ms));
    for (std::size_t at = 0; at < cluster_.size(); ++at)
      if (!cluster_.node(at).alive())
        TOWPATH_CHECK(restart(at));
    return eventually([this] {
      return cluster_.has_converged() ? status{} : fail(errc::timeout, "some nodes are no members");
    });
  }

  /// `check` says with `timeout` that it is worth trying again.
  status eventually(const std::function<status()>& check) {
    const auto deadline = run_.now() + time_to_converge;
    for (duration pause = 100ms;; pause *= 2) {
      auto held = check();
      if (held || held.error().code != errc::timeout)
        return held;
      if (run_.now() >= deadline)
        return fail(errc::internal, "the cluster converges: {}", held.error().message);
      TOWPATH_CHECK(run_.run_for(pause));
    }
  }

  status check_leases() const {
    for (std::size_t at = 0; at < cluster_.size(); ++at)
      if (const auto clean = check_nothing_is_left(cluster_.node(at)); !clean)
        return error{errc::timeout, clean.error().message};
    return {};
  }

  /// For each block of the model's prompts, whether the node finds it. With a tier's name, a client
  /// asks its own node alone, which then answers for all of its tiers.
  result<std::vector<bool>> found_at(std::size_t at, const kv_model& model, const char* tier) {
    if (all_keys_[model.name].empty())
      for (std::uint64_t path = 0; path < 1U << kv_workload::max_prompt_blocks; ++path)
        all_keys_[model.name].push_back(
            kv_workload::prompt(model, path, kv_workload::max_prompt_blocks));
    const auto client = *admin_process_.spawn_kv_client(cluster_.address(at), model);
    const auto& prompts = all_keys_[model.name];
    const auto answers = std::make_shared<std::map<std::size_t, result<kv_outcome>>>();
    for (std::size_t index = 0; index < prompts.size(); ++index)
      admin_.ask<msg::kv_reply>(
          client,
          msg::kv_request{{.verb = kv_verb::contains, .keys = prompts[index], .from_tier = tier}},
          [answers, index](const result<msg::kv_reply>& got) {
            answers->emplace(index, got ? got->outcome : got.error());
          });
    TOWPATH_CHECK(run_.run_until([&] { return answers->size() == prompts.size(); }, 1min));
    caf::anon_send_exit(client, caf::exit_reason::user_shutdown);
    std::vector<bool> flags;
    for (const auto& [index, outcome] : *answers) {
      if (!outcome)
        return fail(errc::timeout, "a call on a healthy node failed: {}", outcome.error().message);
      flags.insert(flags.end(), outcome->flags.begin(), outcome->flags.end());
    }
    return flags;
  }

  result<std::vector<bool>> held_anywhere(const kv_model& model) {
    std::vector<bool> any;
    for (std::size_t at = 0; at < cluster_.size(); ++at) {
      TOWPATH_TRY(own, found_at(at, model, "memory"));
      any.resize(own.size());
      std::transform(own.begin(), own.end(), any.begin(), any.begin(), std::logical_or{});
    }
    return any;
  }

  status check_directory() {
    counts_.shared_blocks = 0;
    for (const auto& model : kv_workload::models()) {
      TOWPATH_TRY(held, held_anywhere(model));
      for (std::size_t at = 0; at < cluster_.size(); ++at) {
        TOWPATH_TRY(found, found_at(at, model, ""));
        if (found != held)
          return fail(errc::timeout, "the directory of {} differs from what the nodes hold",
                      cluster_.address(at));
      }
      counts_.shared_blocks += std::count(held.begin(), held.end(), true);
    }
    return {};
  }

  /// So many calls need every expert.
  status check_experts() {
    const auto first_failure = std::make_shared<status>();
    for (int call = 0; call < 12; ++call)
      experts_->submit(10s, [first_failure](const status& outcome) {
        *first_failure = *first_failure ? outcome : *first_failure;
      });
    TOWPATH_CHECK(run_.run_until([this] { return experts_->is_idle(); }, 1min));
    counts_.verified_expert_calls = experts_->verified_calls();
    if (!*first_failure)
      return error{errc::timeout, first_failure->error().message};
    return experts_->check_untouched();
  }

  status check_purge() {
    const auto& model = any_model();
    TOWPATH_TRY(before, held_anywhere(model));
    const auto asked = run_.random(cluster_.size());
    std::vector<process_id> cut_off;
    for (std::size_t at = 0; at < cluster_.size(); ++at) {
      const auto process = cluster_.node(at).process();
      const auto roll = at == asked ? 3 : run_.random(5);
      if (roll == 0)
        run_.kill(process);
      else if (roll == 1)
        freeze_for_a_while(run_, process, longest_freeze);
      else if (roll == 2)
        cut_off.push_back(process);
    }
    cluster_.partition(cut_off);
    TOWPATH_TRY(purged, admin_.wait_for<msg::purge_reply>(
                            run_, admin_process_.spawn_remote_node(cluster_.address(asked)),
                            msg::purge_request{{model.name}, 50s}));
    TOWPATH_CHECK(recover());
    if (!purged.counts)
      return {};
    TOWPATH_TRY(after, held_anywhere(model));
    if (std::count(after.begin(), after.end(), true) != 0)
      return fail(errc::internal, "reports are true: a block has outlived a purge that succeeded");
    counts_.purged_blocks = std::count(before.begin(), before.end(), true);
    return {};
  }

  simulation& run_;
  node_config config_;
  simulated_cluster cluster_;
  simulated_process admin_process_;
  scripted_actor admin_;
  std::shared_ptr<kv_workload> clients_;
  std::shared_ptr<expert_workload> experts_;
  std::shared_ptr<bystanders> bystanders_ = std::make_shared<bystanders>(run_, cluster_);
  std::shared_ptr<block_history> history_ = std::make_shared<block_history>();
  /// The purges under way that every node has been there for so far.
  std::shared_ptr<std::set<std::size_t>> purges_of_all_ = std::make_shared<std::set<std::size_t>>();
  std::optional<rogue_client> rogue_;
  std::shared_ptr<bool> has_faults_ = std::make_shared<bool>(true);
  std::map<std::string, std::vector<kv_keys>> all_keys_;
  cluster_scenario_counts counts_;
};

} // namespace

result<cluster_scenario_counts> run_cluster_scenario(simulation& run) {
  auto config = kv_scenario_config(run);
  // Blocks that expire by themselves would hide those that a fault has lost or brought back.
  config.ttl = {};
  // No node has room for all twelve experts, so they move as nodes come and go.
  if (run.chance(0.5))
    config.experts = {.checkpoint = random_checkpoint,
                      .memory = (6 + run.random(5)) * open_random_model().source->shape().bytes()};
  TOWPATH_TRY(cluster, simulated_cluster::spawn(run, 2 + run.random(3), config));
  return scenario{run, config, cluster}.play();
}

} // namespace towpath::simulator
