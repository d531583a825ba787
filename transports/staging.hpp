#pragma once

#include <towpath/core/error.hpp>

namespace towpath {

/// What a pull fails with if it cannot read this tensor in place now, although the next may work.
/// After `not_implemented` instead, a relay has the sender stage from then on.
inline constexpr errc stage_this_time = errc::no_capable_backend;

} // namespace towpath
