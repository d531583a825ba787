#pragma once

#include <towpath/messages/gateway_actor.hpp>
#include <towpath/messages/leader_actor.hpp>
#include <towpath/node/control_protocol.hpp>
#include <towpath/node/expert_service.hpp>

#include <map>

namespace towpath {

/// Starts the actor that answers the control port. It has no state, so it can be restarted.
gateway_actor spawn_gateway(caf::actor_system& system, control::node_identity node,
                            leader_actor leader, transport_actor io, expert_service experts = {});

/// The same for a relay, which offers the transports in `paths`.
gateway_actor spawn_relay_gateway(caf::actor_system& system, incarnation self, transport_user relay,
                                  std::map<std::string, transport_actor> paths);

} // namespace towpath
