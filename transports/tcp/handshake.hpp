#pragma once

#include <towpath/transports/arena_ranges.hpp>
#include <towpath/transports/tcp/stream.hpp>
#include <towpath/transports/transport.hpp>

// Every connection starts with a hello that shows a ticket's secret, and the inviter's answer.
namespace towpath::tcp {

/// A channel has one connection for its frames, and a pool of others for bytes.
enum class role : std::uint32_t { frames = 1, data = 2 };

/// In a ticket's address, asks for TLS.
inline constexpr std::string_view tls_prefix = "tls:";

/// As in `transport_config`.
struct tls_settings {
  std::optional<tls_context> credentials;
  bool required = false;
};

struct dialed_stream {
  std::shared_ptr<stream> connection;
  arena_shape remote;
};

/// Gives up after ten seconds.
task<result<dialed_stream>> dial_stream(const channel_ticket& ticket, role wanted,
                                        const tls_settings& tls, const waiter& waits);

struct dialer_hello {
  role wanted{};
  std::string secret;
};

task<result<dialer_hello>> read_hello(stream& connection, const tls_settings& tls,
                                      const waiter& waits);

/// `refusal` is zero to accept.
task<status> send_answer(stream& connection, errc refusal, arena_shape exported,
                         const waiter& waits);

} // namespace towpath::tcp
