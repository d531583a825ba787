#pragma once

#include <towpath/client/relay.hpp>

namespace towpath {

/// Adds Towpath's own relay types to the global registry, which has its transports already.
void register_relay_types();

relay_operation failed_operation(const error& reason);

} // namespace towpath
