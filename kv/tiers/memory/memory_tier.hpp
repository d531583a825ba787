#pragma once

#include <towpath/core/backend_registry.hpp>

namespace towpath::kv {

/// The tier in shared memory, which clients read and write themselves.
backend memory_tier_backend();

} // namespace towpath::kv
