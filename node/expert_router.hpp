#pragma once

#include <towpath/experts/expert_router_actor.hpp>
#include <towpath/experts/experts_options.hpp>
#include <towpath/node/local_node.hpp>

namespace towpath {

/// Spawns a router for the hosts at these addresses, and for the others of their cluster. `system`
/// needs no modules or settings.
///
/// It does not wait for the hosts, and fails only for a bad address or option. The actor ends on an
/// exit message, or when it is idle and its last handle is dropped.
result<expert_router_actor> spawn_expert_router(caf::actor_system& system,
                                                const std::vector<expert_host>& hosts,
                                                const experts_options& options = {});

/// The same for a node in this process, which is the host "embedded". The actor is in the node's
/// system, has its credentials by default, and also ends when the node does.
result<expert_router_actor> spawn_expert_router(const local_node& node,
                                                const experts_options& options = {});

} // namespace towpath
