#pragma once

#include <towpath/core/rdma_settings.hpp>
#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>
#include <towpath/experts/expert_settings.hpp>
#include <towpath/kv/storage_settings.hpp>
#include <towpath/kv/tier_quotas.hpp>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace towpath {

/// How a node finds the others. docs/cluster.md describes each setting.
struct cluster_settings {
  /// Other nodes, as HOST:PORT,..., or etcd as etcd://HOST:PORT,.../PREFIX. A node with neither can
  /// still be joined.
  std::string join;
  /// HOST or HOST:PORT. Empty means where it listens.
  std::string advertise;
  /// Files for etcd's TLS.
  std::string etcd_ca;
  std::string etcd_cert;
  std::string etcd_key;
  /// For an etcd with authentication. With no file, the password is `TOWPATH_ETCD_PASSWORD`.
  std::string etcd_user{};
  std::string etcd_password_file{};
};

/// A node's settings. docs/configuration.md describes each.
struct node_config {
  /// The control port. An embedded node opens none, and a `local_node` only if it listens.
  std::string listen = "127.0.0.1:7411";
  std::uint64_t memory = std::uint64_t{1} << 30U;
  /// Empty means the default policy.
  std::string policy;
  /// Empty means an abstract socket, which leaves no file behind.
  std::string socket;
  unsigned socket_mode = 0600;
  /// Empty means `TOWPATH_CREDENTIALS`, or else the user's default folder.
  std::string credentials;
  duration lease_timeout = std::chrono::seconds{3};
  std::size_t max_clients = 256;
  /// Zero means half of `memory`, but at least 256 MiB.
  std::uint64_t client_write_limit = 0;
  /// How long after its write a block expires. Zero means never.
  duration ttl{};
  disk_settings disk;
  s3_settings s3;
  expert_settings experts;
  /// Whether all data that leaves the machine is encrypted, which rules out RDMA.
  bool tls = false;
  cluster_settings cluster;
  /// HOST:PORT for the page, the metrics and the probes. Empty means none.
  std::string http;
  /// HOST:PORT at which anyone may run the experts, with Expert Kit's gRPC call. Empty means none.
  std::string grpc;
  /// Tiers below memory, besides those that `disk` and `s3` stand for.
  std::vector<tier_settings> tiers;
  /// Passed on to every transport that the node starts.
  std::map<std::string, std::string> transport_settings;
  /// Shared libraries that register tiers or transports. `validate` loads them.
  std::vector<std::string> plugins;
  /// By the tier's name, such as "memory" or "disk".
  std::map<std::string, tier_quotas> quotas{};
  /// The first of five TCP ports for the data paths. Zero picks free ones.
  std::uint32_t data_port = 0;
  /// Whether the HTTP port shows only a digest of each tenant.
  bool http_hide_tenants = false;
  rdma_settings rdma{};

  status validate() const;
};

} // namespace towpath
