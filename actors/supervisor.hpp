#pragma once

#include <towpath/core/error.hpp>

#include <caf/actor.hpp>

#include <functional>
#include <string>
#include <vector>

namespace towpath {

struct supervised {
  std::string name;
  caf::actor running;
  /// Starts a replacement. Empty for an actor whose state cannot be rebuilt.
  std::function<caf::actor()> restart;
};

/// Starts an actor that keeps `children` all alive or all stopped.
///
/// A child that ends is restarted, at most three times a minute. If it cannot be, the supervisor
/// stops the others, calls `on_failure`, and ends with that error. An exit message stops them
/// one by one, in order, so that each can still use those after it.
caf::actor spawn_supervisor(caf::actor_system& system, std::vector<supervised> children,
                            std::function<void(const error&)> on_failure);

} // namespace towpath
