#pragma once

#include <towpath/kv/leader/leader_state.hpp>
#include <towpath/kv/leader/placement/block_reader.hpp>
#include <towpath/kv/tiers/storage_tier.hpp>
#include <towpath/messages/leader_actor.hpp>
#include <towpath/messages/tier_actor.hpp>

namespace towpath::kv {

/// Starts the leader. It answers the frames of `paths`' channels, and keeps blocks in `memory` and
/// in `slow`, which are in the order of the state's tiers. Asked to shut down, it first writes out
/// what is only in memory. Only the simulator may keep `state`, to check it between steps.
/// `reader` is null for a node that cannot read from members.
leader_actor spawn_leader(caf::actor_system& system, std::shared_ptr<leader_state> state,
                          tier_actor memory, std::vector<storage_actor> slow,
                          std::vector<transport_actor> paths, reader_actor reader);

} // namespace towpath::kv
