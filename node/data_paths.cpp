#include <towpath/node/data_paths.hpp>

#include <towpath/core/log.hpp>
#include <towpath/transports/net/address.hpp>

#include <filesystem>
#include <fstream>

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
                                   .require_tls = config.tls};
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

const std::string& machine_id() {
  static const auto id = [] {
    std::string line;
    std::ifstream file{"/proc/sys/kernel/random/boot_id"};
    std::getline(file, line);
    return line;
  }();
  return id;
}

std::optional<std::string> socket_path_of(std::string_view address) {
  constexpr std::string_view scheme = "unix:";
  if (address.starts_with(scheme) && !parse_address(address))
    return std::string{address.substr(scheme.size())};
  return address.starts_with('/') ? std::optional{std::string{address}} : std::nullopt;
}

void point_at(const std::string& address, channel_ticket& ticket) {
  if (const auto path = socket_path_of(address)) {
    if (ticket.transport == "shm")
      ticket.address = std::filesystem::path{*path}.replace_filename(
          std::filesystem::path{ticket.address}.filename());
    return;
  }
  for (const std::string_view any : {"0.0.0.0:", "[::]:"})
    for (const std::string prefix : {"", "tls:"})
      if (ticket.transport != "shm" && ticket.address.starts_with(prefix + std::string{any}))
        ticket.address.replace(prefix.size(), any.size() - 1, address, 0, address.rfind(':'));
}

} // namespace towpath
