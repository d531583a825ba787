#pragma once

#include <towpath/node/cluster/join_target.hpp>

#include <functional>
#include <memory>

namespace towpath {

/// What etcd has of a cluster.
struct etcd_view {
  std::set<std::string> addresses;
  /// An encoded `purge_log`, or nothing.
  std::string purges;
};

/// Keeps this node listed in etcd under a lease, and follows the list, on threads of its own. It
/// never gives up. Destroying it takes the node off the list.
class etcd_registry {
public:
  /// Checks all that can fail at the start.
  static status check(const etcd_target& target);

  /// `on_view` runs after each change, and with nothing if the first try fails.
  static std::unique_ptr<etcd_registry>
  start(const etcd_target& target, const std::string& address,
        std::function<void(std::optional<etcd_view>)> on_view);

  virtual ~etcd_registry() = default;

  /// Stores the latest of these, as soon as etcd can be reached.
  virtual void publish_purges(std::string encoded) = 0;
};

} // namespace towpath
