#pragma once

#include <towpath/core/time.hpp>
#include <towpath/transports/net/tls.hpp>

#include <caf/actor.hpp>
#include <caf/io/scribe.hpp>

namespace towpath::control {

/// CAF looks a published actor up by port, although the connection is not its own.
inline constexpr std::uint16_t nominal_port = 1;

inline constexpr duration longest_silence = std::chrono::seconds{10};

/// The broker starts once it is sent the scribe, in CAF's message to publish or to connect.
struct brokered_connection {
  caf::actor broker;
  caf::io::scribe_ptr scribe;
};

/// Gives CAF a connection that Towpath has authenticated. CAF's own TLS is not used: it spins on a
/// connection that stays silent, and blocks while it connects.
///
/// The connection closes when `owner` ends, or after `max_silence` unless that is zero. It holds
/// `slot` until then.
brokered_connection adopt_connection(secure_connection connection, const caf::actor& owner,
                                     duration max_silence, std::shared_ptr<void> slot = {});

} // namespace towpath::control
