#include <towpath/node/node_actors.hpp>

#include <towpath/actors/supervisor.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/node/gateway.hpp>

#include <caf/send.hpp>

namespace towpath {
namespace {

void warn_of_unused(const expert_settings& settings) {
  const auto texts = settings.selection.layers + settings.selection.ids + settings.quantize +
                     settings.kernel + settings.name;
  if (settings.checkpoint.empty() &&
      (!texts.empty() || settings.threads != 0 || settings.memory != 0))
    note_warning("experts_setting_unused", "experts",
                 "the node hosts no experts, since it has settings for them but no checkpoint; add "
                 "--experts");
  if (settings.memory == 0 && settings.replicas != expert_settings{}.replicas)
    note_warning("experts_setting_unused", "experts_replicas",
                 "experts_replicas has no effect without experts_memory, which lets the cluster "
                 "place experts");
}

constexpr std::uint64_t min_default_write_limit = 256 * mib;

template <class Handle>
caf::actor untyped(const Handle& handle) {
  return caf::actor_cast<caf::actor>(handle);
}

} // namespace

bool needs_network(const node_config& config) {
  return !config.cluster.join.empty() || !config.http.empty() || config.experts.memory != 0;
}

control::handler node_actors::handler() const {
  return {[gateway = gateway, credits = credits](control::call asked) {
            (holder_in(asked.content) != nullptr ? credits : gateway)->post(std::move(asked));
          },
          [credits = credits](control::caller_lost lost) { credits->post(lost); }};
}

node_actors::~node_actors() {
  gateway->close();
  credits->close();
  caf::anon_send_exit(supervisor ? supervisor : untyped(tier), caf::exit_reason::user_shutdown);
}

result<std::shared_ptr<node_actors>>
spawn_node_actors(caf::actor_system& system, const node_config& config, const std::string& address,
                  const node_environment& environment,
                  std::function<void(const error&)> on_failure) {
  TOWPATH_CHECK(config.validate());
  const auto& network = environment.network;
  if (!network && needs_network(config))
    return fail(
        errc::invalid_argument,
        "join, http and experts_memory are for a node that listens, not for an embedded one");
  std::optional<prepared_cluster> cluster;
  if (network) {
    TOWPATH_TRY(prepared, prepared_cluster::create(config, environment));
    cluster = std::move(prepared);
  }
  TOWPATH_TRY(policy, kv::make_policy(config.policy));
  TOWPATH_TRY(tier, kv::spawn_top_tier(system, config.memory, environment.id));
  auto node = std::make_shared<node_actors>();
  node->tier = tier.actor;
  node->memory = tier.exported;
  TOWPATH_TRY(path, environment.make_transport("shm", {.listen = true,
                                                       .exported = tier.exported,
                                                       .max_peers = config.max_clients,
                                                       .socket_path = config.socket,
                                                       .socket_mode = config.socket_mode}));
  TOWPATH_TRY(slow, open_slow_tiers(config, environment.open_medium));
  warn_of_unused(config.experts);
  // All that can fail comes before the I/O actors, which only a supervisor would end.
  TOWPATH_TRY(network_paths,
              environment.listen_on_network(config, data_service::kv, tier.exported));
  std::vector<std::shared_ptr<executor>> tier_threads;
  tier_threads.reserve(slow.size());
  for (const auto& [store, description] : slow)
    tier_threads.push_back(environment.make_tier_executor(description.traits.max_orders()));
  if (!config.experts.checkpoint.empty()) {
    TOWPATH_TRY(prepared, prepared_experts::create(config, environment));
    node->experts = std::move(prepared).spawn(system, config.experts.threads, environment);
  }
  node->io = spawn_io_actor(system, path, nullptr, environment.delivery);

  node_services services{{environment.id, address, network ? network->http_address : ""}};
  std::vector<std::string> path_names{"shm"};
  std::vector paths{services.paths["shm"] = node->io};
  for (const auto& [name, other] : network_paths) {
    path_names.push_back(name);
    paths.push_back(services.paths[name] =
                        spawn_io_actor(system, other, nullptr, environment.delivery));
  }

  const auto write_limit = config.client_write_limit != 0
                               ? config.client_write_limit
                               : std::max(config.memory / 2, min_default_write_limit);
  const auto quotas = config.quotas.find(tier.name);
  auto state = std::make_shared<kv::leader_state>(
      kv::leader_config{
          tier.name, config.memory, write_limit, config.lease_timeout, environment.wall_clock,
          config.ttl, environment.id, address, std::move(path_names),
          quotas != config.quotas.end() ? quotas->second : tier_quotas{}, environment.slice},
      std::move(policy));
  for (auto& [store, description] : slow) {
    node->slow_tiers.push_back(kv::spawn_storage_tier(
        system, store, tier.exported, std::move(tier_threads[node->slow_tiers.size()]),
        environment.delivery));
    state->add_tier(std::move(description), *kv::make_policy(config.policy));
  }
  node->leader_state = state;
  // With tcp turned off in the registry, members can still join, but no block can reach them.
  const auto reader =
      cluster && !network_paths.empty()
          ? kv::spawn_block_reader(system, environment.as_client(config), tier.exported)
          : kv::reader_actor{};
  node->leader = kv::spawn_leader(system, std::move(state), node->tier, node->slow_tiers,
                                  std::move(paths), reader);

  if (cluster)
    node->cluster =
        std::move(*cluster).spawn(system, {node->leader, node->experts, node->handler().on_call});
  else
    environment.life->reach(life_cycle::stage::ready);

  services.leader = node->leader;
  services.experts = node->experts;
  services.experts_are_placed = config.experts.memory != 0;
  services.cluster = node->cluster;
  services.tenant_digest = network ? network->tenant_digest : nullptr;
  services.life = environment.life;
  services.wall_clock = environment.wall_clock;
  const auto start_gateway = [&system, mailbox = node->gateway, services] {
    auto fresh = untyped(spawn_gateway(system, services));
    mailbox->open(fresh);
    return fresh;
  };
  const auto credits = untyped(spawn_credit_service(system));
  node->credits->open(credits);
  // Clients hold leases into the arena, so a new leader or tier could hand out bytes in use.
  std::vector<supervised> children{{"gateway", start_gateway(), start_gateway},
                                   {"credit service", credits}};
  if (cluster)
    children.insert(children.end(), {{"membership", untyped(node->cluster.actor)},
                                     {"members' I/O actor", untyped(node->cluster.io)}});
  children.push_back({"KV leader", untyped(node->leader)});
  if (reader)
    children.push_back({"block reader", untyped(reader)});
  for (const auto& [name, io] : services.paths)
    children.push_back({name + " I/O actor", untyped(io)});
  children.push_back({tier.name + " tier", untyped(node->tier)});
  for (std::size_t at = 0; at < slow.size(); ++at)
    children.push_back({slow[at].store->traits().name + " tier", untyped(node->slow_tiers[at])});
  for (const auto& [name, io] : node->experts.paths)
    children.push_back({"experts' " + name + " I/O actor", untyped(io)});
  if (node->experts.host)
    children.push_back({"expert host", untyped(node->experts.host)});
  node->supervisor = spawn_supervisor(system, std::move(children), std::move(on_failure));
  return node;
}

} // namespace towpath
