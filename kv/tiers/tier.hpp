#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/messages/tier_actor.hpp>
#include <towpath/transports/arena.hpp>

namespace towpath::kv {

struct tier_config {
  std::uint64_t capacity = 0;
  incarnation id{};
};

struct running_tier {
  std::string name;
  tier_actor actor;
  /// The memory that clients map, if the tier has any.
  std::shared_ptr<arena> exported;
};

/// What a backend of the kind "tier" holds.
using tier_factory = std::function<result<running_tier>(caf::actor_system&, const tier_config&)>;

/// Starts the tier of that name from the registry.
inline result<running_tier> spawn_tier(caf::actor_system& system, const std::string& name,
                                       const tier_config& config) {
  TOWPATH_TRY(spawn, backend_registry::global().implementation<tier_factory>(
                         {"tier", "store"}, backend_choice::current_or("tier", name)));
  return spawn(system, config);
}

} // namespace towpath::kv
