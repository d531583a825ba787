#pragma once

#include <towpath/core/result.hpp>

// A small allocation can be anywhere: in a destructor, in CAF, or halfway through a change of
// state. No code can recover from the failure of each. So the process keeps a reserve, which a
// `new_handler` frees a piece at a time when `new` fails. Work under way finishes on that, and new
// work is refused until the reserve is whole again. The reserve is never written to, so it takes
// address space and no memory.
namespace towpath {

/// For the start of a call. Fills the reserve, and fails with `out_of_memory` if it cannot. While
/// the reserve is whole this is one load.
status check_memory_reserve();

/// Frees one piece, for a mapping that must not fail. False if none is left.
bool spend_memory_reserve();

} // namespace towpath
