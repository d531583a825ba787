#pragma once

#include <towpath/relay/environment.hpp>
#include <towpath/relay/submitter.hpp>

#include <caf/actor.hpp>

namespace towpath::detail::relay {

/// A relay that runs, and has no door yet.
struct running_relay {
  std::shared_ptr<submitter> calls;
  /// An exit message to it stops the relay. It ends once everything else has.
  caf::actor supervisor;
  control::handler handler;
  /// All that were spawned.
  std::vector<caf::actor> actors;
};

/// Starts an I/O actor for each path, the actor that drives the `relay_state`, and their
/// supervisor.
running_relay start_driver(caf::actor_system& system, environment world);

} // namespace towpath::detail::relay
