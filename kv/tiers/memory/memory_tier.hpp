#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/messages/tier_actor.hpp>
#include <towpath/transports/arena.hpp>

namespace towpath::kv {

/// A node's first tier, which all blocks pass through.
struct top_tier {
  std::string name;
  tier_actor actor;
  /// The shared memory that clients map, and read and write themselves.
  std::shared_ptr<arena> exported;
};

result<top_tier> spawn_top_tier(caf::actor_system& system, std::uint64_t capacity, incarnation id);

backend memory_tier_backend();

} // namespace towpath::kv
