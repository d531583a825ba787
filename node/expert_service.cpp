#include <towpath/node/expert_service.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/resources.hpp>
#include <towpath/transports/net/address.hpp>

namespace towpath {
namespace {

result<transport_config> listening_config(const node_config& config, const std::string& address) {
  transport_config listening{.listen = true,
                             .max_peers = config.max_clients,
                             .socket_path = config.socket.empty() ? "" : config.socket + ".experts",
                             .socket_mode = config.socket_mode};
  if (address.empty())
    return listening;
  TOWPATH_TRY(bound, parse_address(address));
  TOWPATH_TRY(files, credentials::locate(config.credentials));
  TOWPATH_TRY(context, tls_context::load(files));
  listening.listen_host = listening.advertise_host = bound.host;
  listening.credentials = context;
  listening.require_tls = config.tls;
  return listening;
}

} // namespace

result<prepared_experts> prepared_experts::create(const node_config& config,
                                                  const std::string& address) {
  const auto& settings = config.experts;
  TOWPATH_TRY(model, moe::hosted_model::open(settings, moe::files_in(settings.checkpoint)));
  TOWPATH_TRY(ids, model.choose(settings.selection));
  TOWPATH_TRY(listening, listening_config(config, address));
  TOWPATH_TRY(experts, model.load(ids));
  prepared_experts made{std::move(model), std::move(experts)};
  for (const auto& each : backend_registry::global().list()) {
    if (each.kind != "transport" || !each.available || (address.empty() && each.name != "shm") ||
        (config.tls && each.name == "rdma"))
      continue;
    if (auto path = make_transport(each.name, listening))
      made.paths.emplace(each.name, std::move(*path));
    else
      log(log_level::warning, "experts are not served over {}: {}", each.name,
          path.error().message);
  }
  if (made.paths.empty())
    return fail(errc::no_capable_backend, "no transport can serve the experts");
  return made;
}

expert_service prepared_experts::spawn(caf::actor_system& system, unsigned threads) && {
  expert_service service;
  moe::host_environment environment{
      std::move(model),       std::move(experts),    threads != 0 ? threads : usable_cores(), {},
      make_thread_executor(), make_thread_executor()};
  for (const auto& [name, path] : paths)
    environment.paths.push_back(service.paths[name] = spawn_io_actor(
                                    system, path, make_thread_executor(), environment.delivery));
  service.host = moe::spawn_host(system, std::move(environment));
  return service;
}

} // namespace towpath
