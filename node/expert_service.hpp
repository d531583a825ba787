#pragma once

#include <towpath/experts/host/host_actor.hpp>
#include <towpath/node/node_environment.hpp>

namespace towpath {

/// A node's expert host, and its I/O actors by the names of their transports.
struct expert_service {
  detail::experts::host_actor host;
  std::map<std::string, transport_actor> paths;
  detail::experts::model_identity model;
  std::size_t expert_bytes = 0;
};

/// All that can fail about starting one, done before any actor exists.
struct prepared_experts {
  detail::experts::hosted_model model;
  detail::experts::expert_map experts;
  std::map<std::string, std::shared_ptr<transport>> paths;

  /// Loads the experts, and listens on every transport that works here. A node with no network
  /// has shared memory alone.
  static result<prepared_experts> create(const node_config& config, const node_environment& world);

  expert_service spawn(caf::actor_system& system, unsigned threads,
                       const node_environment& world) &&;
};

} // namespace towpath
