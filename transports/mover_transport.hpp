#pragma once

#include <towpath/transports/byte_mover.hpp>
#include <towpath/transports/transport.hpp>

#include <atomic>

namespace towpath {

/// Version 1 was a protocol of its own in Python, with no tickets. docs/formats.md has the rest.
inline constexpr std::uint16_t mover_version = 2;

/// A transport for relays whose channels are tcp's, and whose pulls go through `mover`. The mover
/// sees only the exported arena and the transport's own buffers, never a caller's tensor.
///
/// `quarantined` counts the bytes of buffers that belong to reads which were given up on and have
/// not ended. Such reads keep the mover and its memory alive after the transport has gone.
result<std::shared_ptr<transport>>
make_mover_transport(const std::string& name, std::unique_ptr<byte_mover> mover,
                     const transport_config& config,
                     std::shared_ptr<std::atomic<std::uint64_t>> quarantined);

} // namespace towpath
