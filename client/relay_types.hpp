#pragma once

#include <towpath/client/relay.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath {

namespace detail::relay {
struct environment;
} // namespace detail::relay

/// Adds Towpath's own relay types to the global registry, which has its transports already.
void register_relay_types();

/// A relay over one transport that the registry does not hold, since its caller supplies a part.
result<std::unique_ptr<relay>> create_native_relay(const relay_options& options, std::string name,
                                                   transport_factory make);

/// The relay type of this name, or else one over the transport of this name.
result<relay_factory> find_relay_type(const std::string& name, const relay_options& options);

/// Opens what a relay of one of Towpath's own types runs on.
result<detail::relay::environment> open_relay_environment(const std::string& name,
                                                          const relay_options& options);

relay_operation failed_operation(const error& reason);

} // namespace towpath
