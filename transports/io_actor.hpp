#pragma once

#include <towpath/actors/event_delivery.hpp>
#include <towpath/core/executor.hpp>
#include <towpath/messages/transport_actor.hpp>
#include <towpath/transports/arena.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath {

/// More wait in order, so that a peer that hangs cannot take all of an executor's threads.
inline constexpr unsigned max_pulls_per_channel = 16;
/// While this many pulls have a thread, a channel gets one only if it has no pull running.
inline constexpr unsigned max_shared_pull_threads = 4 * max_pulls_per_channel;

/// Starts `path` and the actor that owns it. Pulls that block run on `transfers`, which is null
/// for a side that only serves. The actor stops the transport when it ends.
transport_actor spawn_io_actor(caf::actor_system& system, std::shared_ptr<transport> path,
                               std::shared_ptr<executor> transfers, event_delivery delivery);

} // namespace towpath
