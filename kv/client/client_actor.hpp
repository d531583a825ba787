#pragma once

#include <towpath/kv/client/kv_driver.hpp>
#include <towpath/kv/kv_worker_actor.hpp>

#include <caf/actor.hpp>

namespace towpath::kv {

/// Unless `node` is null, the actor ends with it.
kv_worker_actor spawn_client(caf::actor_system& system, kv_client_settings settings,
                             kv_worker_parts worker = {}, caf::actor node = {});

} // namespace towpath::kv
