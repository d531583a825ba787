#include <towpath/node/expert_service.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/grpc/channel.hpp>

#include <caf/send.hpp>

namespace towpath {

result<prepared_experts> prepared_experts::create(const node_config& config,
                                                  const node_environment& world) {
  const auto& settings = config.experts;
  TOWPATH_TRY(model, detail::experts::hosted_model::open(
                         settings, world.open_checkpoint(settings.checkpoint)));
  TOWPATH_TRY(ids, model.choose(settings.selection));
  if (const auto each = model.source->shape().bytes(); settings.memory != 0) {
    if (settings.memory < each)
      return fail(errc::invalid_argument, "an experts_memory of {} holds no expert of {}",
                  format_size(settings.memory), format_size(each));
    TOWPATH_CHECK(check_memory(std::min(settings.memory, ids.size() * each), "experts_memory"));
    ids.clear();
  }
  TOWPATH_TRY(local,
              world.make_transport(
                  "shm", {.listen = true,
                          .max_peers = config.max_clients,
                          .socket_path = config.socket.empty()
                                             ? ""
                                             : config.socket + std::string{experts_socket_suffix},
                          .socket_mode = config.socket_mode}));
  std::shared_ptr<transport> grpc;
  if (!config.grpc.empty()) {
    TOWPATH_TRY(channel, detail::experts::grpc_channel());
    TOWPATH_TRY(port, channel.open_port(config.grpc, config.max_clients));
    grpc = std::move(port);
  }
  TOWPATH_TRY(experts, model.load(ids));
  prepared_experts made{std::move(model), std::move(experts)};
  TOWPATH_TRY(remote, world.listen_on_network(config, data_service::experts, nullptr));
  made.paths = std::move(remote);
  made.paths.emplace("shm", std::move(local));
  if (grpc)
    made.paths.emplace(detail::experts::grpc_name, std::move(grpc));
  return made;
}

expert_service prepared_experts::spawn(caf::actor_system& system, unsigned threads,
                                       const node_environment& world) && {
  expert_service service{.model = model.identity, .expert_bytes = model.source->shape().bytes()};
  detail::experts::host_environment environment{
      std::move(model),       std::move(experts),    threads != 0 ? threads : usable_cores(), {},
      world.make_executor(1), world.make_executor(1)};
  environment.delivery = world.delivery;
  environment.local = paths.at("shm");
  environment.path_names.clear();
  for (const auto& [name, path] : paths) {
    environment.path_names.push_back(name);
    environment.paths.push_back(service.paths[name] =
                                    spawn_io_actor(system, path, nullptr, environment.delivery));
  }
  service.host = detail::experts::spawn_host(system, std::move(environment));
  // Its clients ask for no tickets, so its one channel is opened for them.
  if (const auto grpc = service.paths.find(detail::experts::grpc_name); grpc != service.paths.end())
    caf::anon_send(grpc->second, msg::invite{service.host});
  return service;
}

} // namespace towpath
