#include <towpath/node/node_actors.hpp>

#include <towpath/actors/supervisor.hpp>
#include <towpath/core/random.hpp>
#include <towpath/kv/client/client_actor.hpp>
#include <towpath/node/gateway.hpp>
#include <towpath/node/local_node.hpp>

#include <caf/send.hpp>

namespace towpath {
namespace {

constexpr std::uint64_t min_default_write_limit = 256 * mib;

// Transfers share the copy pool, so a second thread only keeps small ones from waiting for large.
constexpr unsigned transfer_threads = 2;

template <class Handle>
caf::actor untyped(const Handle& handle) {
  return caf::actor_cast<caf::actor>(handle);
}

} // namespace

node_environment node_environment::real() {
  return {[](const transport_config& config) { return towpath::make_transport("shm", config); },
          make_thread_executor,
          event_delivery::inline_on_poller,
          new_incarnation(),
          kv::leader_config{}.wall_clock,
          kv::open_medium};
}

gateway_actor node_actors::gateway_slot::get() const {
  const std::lock_guard lock{mutex_};
  return current_;
}

void node_actors::gateway_slot::set(gateway_actor fresh) {
  const std::lock_guard lock{mutex_};
  current_ = std::move(fresh);
}

node_actors::~node_actors() {
  caf::anon_send_exit(supervisor ? supervisor : untyped(tier), caf::exit_reason::user_shutdown);
}

result<std::shared_ptr<node_actors>>
spawn_node_actors(caf::actor_system& system, const node_config& config, const std::string& address,
                  const node_environment& environment,
                  std::function<void(const error&)> on_failure) {
  TOWPATH_CHECK(config.validate());
  const auto& network = environment.network;
  if (!network &&
      (!config.cluster.join.empty() || !config.http.empty() || config.experts.memory != 0))
    return fail(
        errc::invalid_argument,
        "join, http and experts_memory are for `towpath serve`, not for a node inside a program");
  std::optional<prepared_cluster> cluster;
  if (network) {
    TOWPATH_TRY(prepared, prepared_cluster::create(config, *network, environment.id));
    cluster = std::move(prepared);
  }
  TOWPATH_TRY(policy, kv::make_policy(config.policy));
  TOWPATH_TRY(tier, kv::spawn_tier(system, "memory", {config.memory, environment.id}));
  auto node = std::make_shared<node_actors>();
  node->tier = tier.actor;
  node->memory = tier.exported;
  TOWPATH_TRY(path, environment.make_transport({.listen = true,
                                                .exported = tier.exported,
                                                .max_peers = config.max_clients,
                                                .socket_path = config.socket,
                                                .socket_mode = config.socket_mode}));
  TOWPATH_TRY(slow, open_slow_tiers(config, environment.open_medium));
  if (!config.experts.checkpoint.empty()) {
    TOWPATH_TRY(prepared, prepared_experts::create(config, network));
    node->experts = std::move(prepared).spawn(system, config.experts.threads);
  }
  node->io = spawn_io_actor(system, path, environment.make_executor(transfer_threads),
                            environment.delivery);

  node_services services{{environment.id, address, network ? network->http_address : ""}};
  std::vector<std::string> path_names{"shm"};
  std::vector paths{services.paths["shm"] = node->io};
  if (network)
    for (const auto& [name, other] : listen_on_network(config, *network, tier.exported)) {
      path_names.push_back(name);
      paths.push_back(services.paths[name] = spawn_io_actor(system, other, make_thread_executor(),
                                                            environment.delivery));
    }

  const auto write_limit = config.client_write_limit != 0
                               ? config.client_write_limit
                               : std::max(config.memory / 2, min_default_write_limit);
  auto state = std::make_shared<kv::leader_state>(
      kv::leader_config{tier.name, config.memory, write_limit, config.lease_timeout,
                        environment.wall_clock, config.ttl, environment.id, address,
                        std::move(path_names)},
      std::move(policy));
  for (auto& [store, description] : slow) {
    node->slow_tiers.push_back(kv::spawn_storage_tier(
        system, store, tier.exported, environment.make_executor(description.traits.max_orders())));
    state->add_tier(std::move(description), *kv::make_policy(config.policy));
  }
  node->leader_state = state;
  node->leader =
      kv::spawn_leader(system, std::move(state), node->tier, node->slow_tiers, std::move(paths));

  if (cluster)
    node->cluster = std::move(*cluster).spawn(
        system, {node->leader, node->experts, [slot = node->gateway] { return slot->get(); },
                 environment.life});
  else
    environment.life->reach(life_cycle::stage::ready);

  services.leader = node->leader;
  services.experts = node->experts;
  services.experts_are_placed = config.experts.memory != 0;
  services.cluster = node->cluster;
  services.life = environment.life;
  const auto start_gateway = [&system, slot = node->gateway, services] {
    slot->set(spawn_gateway(system, services));
    return untyped(slot->get());
  };
  // Clients hold leases into the arena, so a new leader or tier could hand out bytes in use.
  std::vector<supervised> children{{"gateway", start_gateway(), start_gateway}};
  if (cluster)
    children.insert(children.end(), {{"membership", untyped(node->cluster.actor)},
                                     {"members' I/O actor", untyped(node->cluster.io)}});
  children.push_back({"KV leader", untyped(node->leader)});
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

result<local_node> local_node::spawn(caf::actor_system& system, const node_config& config,
                                     std::function<void(const error&)> on_failure) {
  TOWPATH_TRY(actors, spawn_node_actors(system, config, "", node_environment::real(),
                                        std::move(on_failure)));
  local_node node;
  node.actors_ = std::move(actors);
  return node;
}

result<kv_client_actor> local_node::spawn_kv_client(kv_model model, kv_rank rank) const {
  TOWPATH_TRY(geometry, kv::block_geometry::create(std::move(model), rank));
  return kv::spawn_client(actors_->io.home_system(), std::move(geometry),
                          {actors_->io, actors_->leader, actors_->io});
}

caf::actor local_node::supervisor() const {
  return actors_->supervisor;
}

} // namespace towpath
