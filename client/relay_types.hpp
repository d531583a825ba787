#pragma once

#include <towpath/client/relay.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath {

/// Adds Towpath's own relay types to the global registry, which has its transports already.
void register_relay_types();

/// A relay over these registered transports, the best first. Each of them has to start.
result<std::unique_ptr<relay>> create_native_relay(const relay_options& options,
                                                   std::vector<std::string> transports);

/// A relay over one transport that the registry does not hold, since its caller supplies a part.
result<std::unique_ptr<relay>> create_native_relay(const relay_options& options, std::string name,
                                                   transport_factory make);

relay_operation failed_operation(const error& reason);

} // namespace towpath
