#include <towpath/node/node_config.hpp>

#include <towpath/control/node_address.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/grpc/channel.hpp>
#include <towpath/experts/host/loader.hpp>
#include <towpath/kv/footprint.hpp>
#include <towpath/kv/leader/policy/eviction_policy.hpp>
#include <towpath/node/builtin_backends.hpp>
#include <towpath/node/cluster/join_target.hpp>
#include <towpath/node/config/data_ports.hpp>
#include <towpath/node/config/plugins.hpp>
#include <towpath/node/config/tier_list.hpp>
#include <towpath/transports/net/address.hpp>

#include <sys/un.h>

namespace towpath {
namespace {

status check_grpc(const node_config& config) {
  TOWPATH_TRY(address, parse_address(config.grpc));
  TOWPATH_CHECK(detail::experts::grpc_channel());
  if (config.experts.checkpoint.empty())
    return fail(errc::invalid_argument, "grpc serves experts, so it needs the setting experts");
  if (config.tls && address.host != "127.0.0.1" && address.host != "::1" &&
      address.host != "localhost")
    return fail(errc::invalid_argument,
                "grpc is not encrypted, so with tls it must be on 127.0.0.1, ::1 or localhost");
  return {};
}

status check_quotas(const node_config& config, std::span<const tier_settings> slow) {
  std::vector<std::string> names{"memory"};
  for (const auto& tier : slow)
    names.push_back(tier.name);
  for (const auto& [name, limits] : config.quotas)
    if (std::ranges::count(names, name) == 0)
      return fail(errc::invalid_argument,
                  "there is a quota for the tier {}, but the node has only: {}", quote(name),
                  join(names));
  return {};
}

status check_data_port(const node_config& config) {
  const auto first = config.data_port;
  if (first > UINT16_MAX + 1 - data_port_count)
    return fail(errc::invalid_argument, "data_port is {}; as the first of {}, it is at most {}",
                first, data_port_count, UINT16_MAX + 1 - data_port_count);
  for (const auto& other : {config.listen, config.http, config.grpc})
    if (const auto address = parse_address(other);
        address && first != 0 && address->port >= first && address->port < first + data_port_count)
      return fail(errc::invalid_argument,
                  "data_port takes the ports {} to {}, and {} is among them", first,
                  first + data_port_count - 1, quote(other));
  return {};
}

} // namespace

status node_config::validate() const {
  using namespace std::chrono_literals;
  register_builtin_backends();
  for (const auto& path : plugins)
    TOWPATH_CHECK(load_plugin(path));
  TOWPATH_CHECK(parse_address(listen));
  TOWPATH_CHECK(kv::make_policy(policy));
  TOWPATH_CHECK(rdma.validate());
  if (memory < kv::footprint(1))
    return fail(errc::invalid_argument, "a memory of {} holds no block; give it a unit, like 4GiB",
                format_size(memory));
  if (const auto most = sizeof(sockaddr_un::sun_path) - 1 - control_socket_suffix.size();
      socket.size() > most)
    return fail(errc::invalid_argument, "the socket path has {} bytes; the limit is {}",
                socket.size(), most);
  for (const auto& path : {socket, credentials, cluster.etcd_ca, cluster.etcd_cert,
                           cluster.etcd_key, cluster.etcd_password_file})
    if (path.find('\0') != std::string::npos)
      return fail(errc::invalid_argument, "the path {} has a NUL in it", quote(path));
  if (socket_mode > 0777)
    return fail(errc::invalid_argument, "the socket mode {:o} is over 777", socket_mode);
  if (lease_timeout < 100ms || lease_timeout > 24h)
    return fail(errc::invalid_argument, "the lease timeout is {}; it must be from 100ms to 24h",
                format_duration(lease_timeout));
  if (max_clients == 0)
    return fail(errc::invalid_argument, "max_clients must be at least 1");
  if (ttl < 0s)
    return fail(errc::invalid_argument, "the ttl cannot be negative");
  if (!http.empty())
    TOWPATH_CHECK(parse_address(http));
  if (!grpc.empty())
    TOWPATH_CHECK(check_grpc(*this));
  if (!cluster.advertise.empty())
    TOWPATH_CHECK(parse_advertised(cluster.advertise, 0));
  TOWPATH_CHECK(parse_join(cluster));
  TOWPATH_TRY(slow, tiers_of(*this));
  TOWPATH_CHECK(check_quotas(*this, slow));
  TOWPATH_CHECK(check_data_port(*this));
  return detail::experts::check_settings(experts);
}

} // namespace towpath
