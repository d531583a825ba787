#pragma once

#include <towpath/client/remote_node.hpp>
#include <towpath/control/control_client.hpp>

// The actors of remote_node.hpp over any `control_client`, which the simulator has its own of.
namespace towpath::detail {

remote_node spawn_remote_node(caf::actor_system& system, std::string address,
                              std::shared_ptr<control_client> control);
credit_pool_actor spawn_remote_credit_pool(caf::actor_system& system, std::string address,
                                           std::string name,
                                           std::shared_ptr<control_client> control);

} // namespace towpath::detail
