#include <towpath/transports/tcp/handshake.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/version.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/net/ticket_table.hpp>

#include <array>

namespace towpath::tcp {
namespace {

constexpr auto dial_timeout = std::chrono::seconds{10};

struct preamble {
  std::uint32_t magic = 0x63745754; // "TWtc"
  std::uint32_t version = 1;

  status check() const {
    if (magic != preamble{}.magic)
      return fail(errc::protocol, "the peer does not speak Towpath's tcp protocol");
    return check_version("tcp", version, preamble{}.version);
  }
};

struct hello {
  preamble start;
  role wanted{};
  std::array<char, ticket_table::secret_size> secret{};
};

struct answer {
  preamble start;
  std::uint64_t refusal = 0;
  arena_shape exported;
};

task<result<dialed_stream>> connect_and_greet(const channel_ticket& ticket, role wanted,
                                              const tls_settings& tls, const waiter& waits) {
  const bool encrypted = ticket.address.starts_with(tls_prefix) &&
                         parse_address(ticket.address.substr(tls_prefix.size()));
  if (encrypted ? !tls.credentials : tls.required)
    co_return fail(errc::unauthenticated, "only one side of the connection to {} uses TLS",
                   ticket.address);
  TOWPATH_CO_TRY(address, parse_address(ticket.address.substr(encrypted ? tls_prefix.size() : 0)));
  TOWPATH_CO_TRY(socket, co_await tcp_connect(address, waits));
  dialed_stream dialed{std::make_shared<stream>(std::move(socket))};
  auto& connection = *dialed.connection;
  if (encrypted)
    TOWPATH_CO_CHECK(co_await connection.secure(*tls.credentials, tls_stream::side::client, waits));
  hello ours{.wanted = wanted};
  ticket.secret.copy(ours.secret.data(), ours.secret.size());
  TOWPATH_CO_CHECK(co_await connection.write_all(bytes_in(ours), waits));
  answer theirs;
  TOWPATH_CO_CHECK(co_await connection.read_all(bytes_in(theirs), waits));
  TOWPATH_CO_CHECK(theirs.start.check());
  if (theirs.refusal != 0)
    co_return fail(static_cast<errc>(theirs.refusal),
                   "{} refused the ticket as unknown, used or expired", ticket.address);
  dialed.remote = theirs.exported;
  co_return dialed;
}

} // namespace

task<result<dialed_stream>> dial_stream(const channel_ticket& ticket, role wanted,
                                        const tls_settings& tls, const waiter& waits) {
  auto limited = waits;
  limited.deadline = steady_clock::now() + dial_timeout;
  auto dialed = co_await connect_and_greet(ticket, wanted, tls, limited);
  if (!dialed && steady_clock::now() >= limited.deadline)
    co_return fail(errc::timeout, "{} did not answer within {}", ticket.address,
                   format_duration(dial_timeout));
  co_return dialed;
}

task<result<dialer_hello>> read_hello(stream& connection, const tls_settings& tls,
                                      const waiter& waits) {
  if (tls.required)
    TOWPATH_CO_CHECK(co_await connection.secure(*tls.credentials, tls_stream::side::server, waits));
  hello theirs;
  TOWPATH_CO_CHECK(co_await connection.read_all(bytes_in(theirs.start), waits));
  TOWPATH_CO_CHECK(theirs.start.check());
  std::array rest{bytes_in(theirs.wanted), bytes_in(theirs.secret)};
  TOWPATH_CO_CHECK(co_await connection.read_all(rest, waits));
  dialer_hello read{theirs.wanted, {theirs.secret.begin(), theirs.secret.end()}};
  co_return read;
}

task<status> send_answer(stream& connection, errc refusal, arena_shape exported,
                         const waiter& waits) {
  const answer ours{{}, static_cast<std::uint64_t>(refusal), exported};
  co_return co_await connection.write_all(bytes_in(ours), waits);
}

} // namespace towpath::tcp
