#include <towpath/node/node_environment.hpp>

#include <towpath/control/client_environment.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/tcp/tcp_transport.hpp>

namespace towpath {

node_environment node_environment::real() {
  return {
      .make_transport = towpath::make_transport,
      .transports = usable_transports,
      .make_member_transport = tcp::make_tcp_transport,
      .make_executor = make_thread_executor,
      .make_tier_executor = make_thread_executor,
      .id = new_incarnation(),
      .wall_clock =
          [] { return std::chrono::floor<wall_time::duration>(std::chrono::system_clock::now()); },
      .open_medium = kv::open_medium,
      .open_checkpoint = detail::experts::files_in,
      .resolve = resolve_name};
}

result<std::map<std::string, std::shared_ptr<transport>>>
node_environment::listen_on_network(const node_config& config, data_service service,
                                    const std::shared_ptr<arena>& exported) const {
  std::map<std::string, std::shared_ptr<transport>> paths;
  if (!network)
    return paths;
  note_unusable_cards(config.rdma);
  transport_config listening{.listen = true,
                             .exported = exported,
                             .max_peers = config.max_clients,
                             .listen_host = network->listen_host,
                             .credentials = network->credentials,
                             .require_tls = config.tls,
                             .settings = config.transport_settings,
                             .rdma = config.rdma};
  for (const auto& name : transports(config.tls)) {
    if (name == "shm")
      continue;
    listening.listen_port = data_port_of(config, service, name);
    if (auto path = make_transport(name, listening))
      paths.emplace(name, std::move(*path));
    else if (name == "tcp")
      return about("cannot serve over tcp", path.error());
    else
      note_warning("transport_left_out", name,
                   fmt::format("not serving over {}: {}", name, path.error().message));
  }
  return paths;
}

client_environment node_environment::as_client(const node_config& config) const {
  const auto& self = network.value();
  const transport_config dialing{.credentials = self.credentials,
                                 .require_tls = config.tls,
                                 .settings = config.transport_settings,
                                 .rdma = config.rdma};
  auto names = transports(config.tls);
  // It would map all of a member's memory for a few blocks, and members rarely share a machine.
  std::erase(names, "shm");
  return {.control = self.control,
          .make_transport = [make = make_transport,
                             dialing](const std::string& name) { return make(name, dialing); },
          .make_executor = make_executor,
          .transports = std::move(names)};
}

} // namespace towpath
