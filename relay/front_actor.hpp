#pragma once

#include <towpath/relay/environment.hpp>
#include <towpath/relay/relay_actor.hpp>

#include <caf/actor.hpp>

namespace towpath::detail::relay {

struct spawned_relay {
  relay_actor handle;
  /// What has to be behind the environment's `address`.
  control::handler handler;
  /// All that were spawned, `handle` among them. None is spawned later.
  std::vector<caf::actor> actors;
};

/// Starts a relay and its public actor. It takes no thread, time or randomness except through
/// `system` and `world`.
spawned_relay spawn_relay(caf::actor_system& system, environment world);

} // namespace towpath::detail::relay
