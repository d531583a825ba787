#pragma once

#include <towpath/core/backend_registry.hpp>

namespace towpath {

/// The global registry, with all of Towpath's own backends in it.
backend_registry& backends();

} // namespace towpath
