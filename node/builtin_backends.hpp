#pragma once

namespace towpath {

/// Adds Towpath's own transports, tiers and policies to the global registry, once.
void register_builtin_backends();

} // namespace towpath
