#pragma once

#include <towpath/core/strided_copy.hpp>

namespace towpath {

/// The stores for a copy whose destination is unlikely to be in any cache, such as pages of a large
/// pool. Ordinary stores would first read all of it from memory.
store_mode stores_for_cold_memory(std::size_t bytes);

} // namespace towpath
