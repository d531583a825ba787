#pragma once

#include <towpath/node/node_config.hpp>

namespace towpath {

/// Who listens on the ports from `data_port` on. A service's RDMA side channel has the next one.
/// Users' firewalls depend on these numbers.
enum class data_service : std::uint32_t { members = 0, kv = 1, experts = 3 };

inline constexpr std::uint32_t data_port_count = 5;

/// Zero for a free port, which a transport from outside the tree always gets.
inline std::uint16_t data_port_of(const node_config& config, data_service service,
                                  std::string_view transport) {
  if (config.data_port == 0 || (transport != "tcp" && transport != "rdma"))
    return 0;
  return static_cast<std::uint16_t>(config.data_port + static_cast<std::uint32_t>(service) +
                                    (transport == "rdma" ? 1 : 0));
}

} // namespace towpath
