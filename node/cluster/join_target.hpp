#pragma once

#include <towpath/node/node_config.hpp>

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
};

/// What `join` names: nodes, or etcd.
struct join_target {
  std::set<std::string> nodes;
  std::optional<etcd_target> etcd;
};

result<join_target> parse_join(const cluster_settings& settings);

} // namespace towpath
