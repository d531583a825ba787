#pragma once

#include <towpath/relay/relay_actor.hpp>

namespace towpath {

/// Starts a relay in a CAF system of the caller's, which needs no modules or settings for it.
/// `type` is "auto" or a registered transport, such as "shm", "tcp" or "rdma". It exchanges tensors
/// with other relay actors and with the relays of `create_relay` alike.
result<relay_actor> spawn_relay(caf::actor_system& system, const std::string& type,
                                const relay_options& options = {});

} // namespace towpath
