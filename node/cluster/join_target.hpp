#pragma once

#include <towpath/node/node_config.hpp>
#include <towpath/transports/net/address.hpp>

#include <functional>
#include <set>

namespace towpath {

struct etcd_target {
  /// URLs with no path.
  std::vector<std::string> endpoints;
  /// Of the cluster's keys. It starts and ends with a slash.
  std::string prefix;
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
  /// Empty for an etcd without authentication.
  std::string user;
  std::string password_file;
};

/// What `join` names: nodes, or etcd.
struct join_target {
  std::set<std::string> nodes;
  std::optional<etcd_target> etcd;
};

result<join_target> parse_join(const cluster_settings& settings);

/// Asks the system for all addresses of a name. It blocks until the answer, or until `stopped`.
result<std::vector<host_port>> resolve_name(const host_port& name,
                                            const std::function<bool()>& stopped);

using name_resolver = std::function<decltype(resolve_name)>;

} // namespace towpath
