#pragma once

#include <cstddef>

namespace towpath::detail::relay {

/// In one put, and so in its metadata and its frames.
inline constexpr std::size_t max_tensors = 4096;

} // namespace towpath::detail::relay
