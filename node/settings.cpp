#include <towpath/node/settings.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

#include <array>
#include <charconv>

namespace towpath {
namespace {

result<std::string> parse_text(std::string_view text) {
  return std::string{text};
}

result<std::uint64_t> parse_clients(std::string_view text) {
  return parse_count(text, 1, 65536);
}

result<unsigned> parse_mode(std::string_view text) {
  const auto digits = text.substr(text.starts_with("0o") ? 2 : 0);
  unsigned mode = 0;
  const auto [end, failure] = std::from_chars(digits.begin(), digits.end(), mode, 8);
  if (failure != std::errc{} || end != digits.end())
    return fail(errc::invalid_argument, "{} is not an octal mode like 660", quote(text));
  return mode;
}

status set_logging(serve_settings& into, const std::string& text) {
  const std::vector<std::string> names{"debug", "info", "warning", "error", "off"};
  const auto found = std::ranges::find(names, lower_case(text));
  if (found == names.end())
    return fail(errc::invalid_argument, "{} is not one of {}", quote(text), join(names));
  into.logging = static_cast<log_level>(found - names.begin());
  return {};
}

template <auto Member, auto Parse>
status set(serve_settings& into, const std::string& text) {
  TOWPATH_TRY(value, Parse(text));
  into.node.*Member = std::move(value);
  return {};
}

constexpr std::array<setting, 10> settings{{
    {"listen", "HOST:PORT", "The control port; port 0 picks a free one (127.0.0.1:7411)",
     set<&node_config::listen, parse_text>},
    {"memory", "SIZE", "The size of the memory tier (1GiB)", set<&node_config::memory, parse_size>},
    {"policy", "NAME", "The eviction policy (lru)", set<&node_config::policy, parse_text>},
    {"socket", "PATH", "The Unix socket for shared memory (an abstract one)",
     set<&node_config::socket, parse_text>},
    {"socket_mode", "MODE", "That socket's permissions, in octal (600)",
     set<&node_config::socket_mode, parse_mode>},
    {"credentials", "DIR", "The folder of the cluster's credentials, made on first use",
     set<&node_config::credentials, parse_text>},
    {"lease_timeout", "TIME", "How long a silent client keeps its leases (3s)",
     set<&node_config::lease_timeout, parse_duration>},
    {"max_clients", "N", "The most clients connected at once (256)",
     set<&node_config::max_clients, parse_clients>},
    {"client_write_limit", "SIZE",
     "The most that one client may be writing (half the memory, at least 256MiB)",
     set<&node_config::client_write_limit, parse_size>},
    {"log_level", "LEVEL", "debug, info, warning, error or off (info)", set_logging},
}};

} // namespace

std::string setting::flag() const {
  auto dashed = "--" + std::string{key};
  std::ranges::replace(dashed, '_', '-');
  return dashed;
}

status setting::apply(serve_settings& into, const std::string& text) const {
  TOWPATH_CHECK(parse(into, text));
  return into.node.validate();
}

std::span<const setting> all_settings() {
  return settings;
}

} // namespace towpath
