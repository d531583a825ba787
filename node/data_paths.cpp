#include <towpath/node/data_paths.hpp>

#include <towpath/core/log.hpp>

namespace towpath {

std::vector<std::string> usable_transports(bool encrypted) {
  const auto& registry = backend_registry::global();
  auto names = registry.names("transport", "transfer");
  std::erase_if(names, [&](const std::string& name) {
    return (encrypted && name == "rdma") || !registry.validate(name, {"transport", "transfer"});
  });
  return names;
}

std::map<std::string, std::shared_ptr<transport>>
listen_on_network(const node_config& config, const network_identity& network,
                  const std::shared_ptr<arena>& exported) {
  const transport_config listening{.listen = true,
                                   .exported = exported,
                                   .max_peers = config.max_clients,
                                   .listen_host = network.listen_host,
                                   .credentials = network.credentials,
                                   .require_tls = config.tls,
                                   .settings = config.transport_settings};
  std::map<std::string, std::shared_ptr<transport>> paths;
  for (const auto& name : usable_transports(config.tls)) {
    if (name == "shm")
      continue;
    if (auto path = make_transport(name, listening))
      paths.emplace(name, std::move(*path));
    else
      log(log_level::warning, "not serving over {}: {}", name, path.error().message);
  }
  return paths;
}

} // namespace towpath
