#pragma once

#include <towpath/control/client_environment.hpp>
#include <towpath/experts/expert_router_actor.hpp>
#include <towpath/experts/experts_options.hpp>

#include <caf/actor.hpp>

namespace towpath::detail::experts {

/// Spawns a router that has no threads, clock or connections but those of `world`. If there is a
/// `node`, the router ends when that does.
result<expert_router_actor> spawn_router(caf::actor_system& system, client_environment world,
                                         const std::vector<expert_host>& hosts,
                                         const experts_options& options = {},
                                         const caf::actor& node = {});

} // namespace towpath::detail::experts
