#pragma once

namespace towpath {

/// For a thread that is about to run or spawn an actor. CAF has a `thread_local` with a destructor,
/// at whose first use glibc aborts the process if it is out of memory. This makes that first use
/// right after an allocation that the memory reserve stands behind.
void prepare_thread_for_actors();

} // namespace towpath
