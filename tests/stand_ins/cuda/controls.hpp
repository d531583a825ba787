#pragma once

#include <cstdint>

// What the stand-in for the CUDA driver offers to tests, beside NVIDIA's functions. A function is
// named as in source code, without the suffix of its version.
extern "C" {

/// How many calls of a function have succeeded in this process. It also counts "pageable copy",
/// "bounced cuFile read" for memory that cuFile has not registered, "urgent stream" for a priority
/// above the default, "spinning event" for one made without `CU_EVENT_BLOCKING_SYNC`, "begun event
/// wait", and "misuse".
std::uint64_t cuStandInCount(const char* name);

/// Makes the next calls of a function fail as with this `CUresult`.
void cuStandInFail(const char* function, int code, unsigned times);
}
