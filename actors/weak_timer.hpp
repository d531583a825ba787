#pragma once

#include <towpath/core/time.hpp>

#include <caf/fwd.hpp>

namespace towpath {

/// Sends `actor` a `msg::wakeup` at `when`, if it is still there. A timer of CAF's own would keep
/// it alive until then, and with it a system that is waiting to end.
void schedule_wakeup(caf::local_actor& actor, time_point when);

} // namespace towpath
