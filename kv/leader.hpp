#pragma once

#include <towpath/kv/leader_state.hpp>
#include <towpath/messages/leader_actor.hpp>
#include <towpath/messages/tier_actor.hpp>

namespace towpath::kv {

/// Starts the leader. It answers the frames of `io`'s channels, and keeps blocks in `tier`. Only
/// the simulator may keep `state`, to check it between steps.
leader_actor spawn_leader(caf::actor_system& system, std::shared_ptr<leader_state> state,
                          tier_actor tier, transport_actor io);

} // namespace towpath::kv
