#include <towpath/transports/tcp/handshake.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

#include <array>

namespace towpath::tcp {
namespace {

constexpr auto patience = std::chrono::seconds{10};

struct preamble {
  std::uint32_t magic = 0x63745754; // "TWtc"
  std::uint32_t version = 1;

  status check() const {
    if (magic != preamble{}.magic)
      return fail(errc::protocol, "the peer does not speak Towpath's tcp protocol");
    if (version != preamble{}.version)
      return fail(errc::protocol, "tcp protocol versions {} and {} cannot talk to each other",
                  version, preamble{}.version);
    return {};
  }
};

struct hello {
  preamble start;
  role wanted{};
  std::array<char, 2 * secret_bytes> secret{};
};

struct welcome {
  preamble start;
  std::uint64_t refusal = 0;
  arena_shape exported;
};

result<dialed_stream> dial_by(const channel_ticket& ticket, role wanted,
                              const transport_config& config, time_point deadline,
                              const stop_check& stopped) {
  const bool tls = ticket.address.starts_with(tls_prefix) &&
                   parse_address(ticket.address.substr(tls_prefix.size()));
  if (tls ? !config.credentials : config.require_tls)
    return fail(errc::unauthenticated, "only one side of the connection to {} uses TLS",
                ticket.address);
  TOWPATH_TRY(address, parse_address(ticket.address.substr(tls ? tls_prefix.size() : 0)));
  TOWPATH_TRY(socket, tcp_connect(address, deadline, stopped));
  auto connection = std::make_shared<stream>(std::move(socket));
  if (tls)
    TOWPATH_CHECK(connection->secure(*config.credentials, tls_stream::side::client, stopped));
  hello ours{.wanted = wanted};
  ticket.secret.copy(ours.secret.data(), ours.secret.size());
  TOWPATH_CHECK(connection->write_value(ours, stopped));
  welcome theirs;
  TOWPATH_CHECK(connection->read_value(theirs, stopped));
  TOWPATH_CHECK(theirs.start.check());
  if (theirs.refusal != 0)
    return fail(static_cast<errc>(theirs.refusal),
                "{} refused the ticket as unknown, used or expired", ticket.address);
  return dialed_stream{std::move(connection), theirs.exported};
}

} // namespace

result<dialed_stream> dial_stream(const channel_ticket& ticket, role wanted,
                                  const transport_config& config, const stop_check& stopped) {
  const auto deadline = steady_clock::now() + patience;
  auto dialed = dial_by(ticket, wanted, config, deadline,
                        [&] { return steady_clock::now() >= deadline || (stopped && stopped()); });
  if (!dialed && steady_clock::now() >= deadline)
    return fail(errc::timeout, "{} did not answer within {}", ticket.address,
                format_duration(patience));
  return dialed;
}

result<greeting> read_hello(stream& connection, const transport_config& config,
                            const stop_check& stopped) {
  if (config.require_tls)
    TOWPATH_CHECK(connection.secure(*config.credentials, tls_stream::side::server, stopped));
  hello theirs;
  TOWPATH_CHECK(connection.read_value(theirs.start, stopped));
  TOWPATH_CHECK(theirs.start.check());
  TOWPATH_CHECK(
      connection.read_all({{&theirs.wanted, sizeof theirs - sizeof theirs.start}}, stopped));
  return greeting{theirs.wanted, {theirs.secret.begin(), theirs.secret.end()}};
}

status send_welcome(stream& connection, errc refusal, const arena_shape& exported,
                    const stop_check& stopped) {
  return connection.write_value(welcome{{}, static_cast<std::uint64_t>(refusal), exported},
                                stopped);
}

} // namespace towpath::tcp
