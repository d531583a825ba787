#pragma once

#include <caf/actor_system_config.hpp>

namespace towpath::control {

/// Gives `config` a scheduler whose threads are started here, before the system is. CAF's own
/// starts them inside the system's constructor, which ends the process if one cannot be had.
/// Throws an `error_exception` in that case.
void load_scheduler(caf::actor_system_config& config);

/// Marks the calling thread as one that the system's end waits for.
void enter_system_thread();
bool is_system_thread();

} // namespace towpath::control
