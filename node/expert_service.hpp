#pragma once

#include <towpath/experts/host/host_actor.hpp>
#include <towpath/node/node_config.hpp>

namespace towpath {

/// A node's expert host, and its I/O actors by the names of their transports.
struct expert_service {
  expert_host_actor host;
  std::map<std::string, transport_actor> paths;
};

/// All that can fail about starting one, done before any actor exists.
struct prepared_experts {
  moe::hosted_model model;
  moe::expert_map experts;
  std::map<std::string, std::shared_ptr<transport>> paths;

  /// Loads the experts, and listens on every transport that works here. A node with no `address`
  /// has shared memory alone.
  static result<prepared_experts> create(const node_config& config, const std::string& address);

  expert_service spawn(caf::actor_system& system, unsigned threads) &&;
};

} // namespace towpath
