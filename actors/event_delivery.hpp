#pragma once

namespace towpath {

/// Where the actors run that a message from outside the actor system wakes.
enum class event_delivery {
  /// On the sender's own thread, which saves a wake-up.
  inline_on_poller,
  scheduled,
};

} // namespace towpath
