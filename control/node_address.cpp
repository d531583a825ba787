#include <towpath/control/node_address.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/transports/net/address.hpp>

#include <filesystem>
#include <fstream>

namespace towpath {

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

status check_address(const std::string& address) {
  if (!socket_path_of(address))
    TOWPATH_CHECK(parse_address(address));
  return {};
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
