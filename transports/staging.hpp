#pragma once

#include <towpath/core/error.hpp>

#include <cstdint>

namespace towpath {

/// What a pull fails with if it cannot read this tensor in place now, although the next may work.
/// After `not_implemented` instead, a relay has the sender stage from then on.
inline constexpr errc stage_this_time = errc::no_capable_backend;

/// On a transport that has a `peer_arena`, the region of a tensor whose address is its offset
/// there.
inline constexpr std::uint64_t arena_region = 1;

} // namespace towpath
