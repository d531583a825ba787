#pragma once

#include <towpath/transports/arena.hpp>
#include <towpath/transports/tcp/stream.hpp>
#include <towpath/transports/transport.hpp>

// Every connection starts with a hello that shows a ticket's secret, and a welcome.
namespace towpath::tcp {

/// A channel has one connection for its frames, and a pool of others for bytes.
enum class role : std::uint32_t { frames = 1, data = 2 };

inline constexpr std::size_t secret_bytes = 32;

/// In a ticket's address, asks for TLS.
inline constexpr std::string_view tls_prefix = "tls:";

struct dialed_stream {
  std::shared_ptr<stream> connection;
  arena_shape remote;
};

result<dialed_stream> dial_stream(const channel_ticket& ticket, role wanted,
                                  const transport_config& config, const stop_check& stopped);

struct greeting {
  role wanted{};
  std::string secret;
};

result<greeting> read_hello(stream& connection, const transport_config& config,
                            const stop_check& stopped);

/// `refusal` is zero to accept.
status send_welcome(stream& connection, errc refusal, const arena_shape& exported,
                    const stop_check& stopped);

} // namespace towpath::tcp
