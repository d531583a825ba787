#pragma once

#include <towpath/core/time.hpp>

#include <functional>

namespace towpath::gpu {

/// Has a job run after a delay, and never on the caller's stack. Returns false if it cannot.
using scheduler = std::function<bool(duration delay, std::function<void()> job)>;

/// The process's scheduler for slow calls of the driver that no request should wait for. Its one
/// thread starts on first use. When the process exits, the jobs that have not begun never do.
bool run_in_background(duration delay, std::function<void()> job);

} // namespace towpath::gpu
