#pragma once

#include <towpath/messages/credit_pool_actor.hpp>

namespace towpath {

/// Starts an actor that lends a budget to other actors of `system`. A holder's credits return when
/// it ends. One that sends nothing for `config.lease_timeout` counts as hung.
result<credit_pool_actor> spawn_credit_pool(caf::actor_system& system,
                                            const credit_pool_config& config);

} // namespace towpath
