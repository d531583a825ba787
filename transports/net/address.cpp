#include <towpath/transports/net/address.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <cctype>

#include <arpa/inet.h>

namespace towpath {

std::string host_port::to_string() const {
  return is_ipv6() ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port);
}

bool host_port::is_numeric() const {
  in_addr parsed{};
  return is_ipv6() || ::inet_pton(AF_INET, host.c_str(), &parsed) == 1;
}

bool host_port::is_loopback() const {
  return is_numeric() ? host.starts_with("127.") || host == "::1"
                      : ('.' + lower_case(host)).ends_with(".localhost");
}

result<host_port> parse_address(std::string_view text) {
  text = trim(text);
  const auto colon = text.rfind(':');
  auto host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed)
    host = host.substr(1, host.size() - 2);
  const auto allowed = [bracketed](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_' ||
           (bracketed && (letter == ':' || letter == '%'));
  };
  const auto port = parse_count(text.substr(colon + 1), 0, UINT16_MAX);
  if (colon == std::string_view::npos || host.empty() || !std::ranges::all_of(host, allowed) ||
      !port)
    return fail(errc::invalid_argument,
                "{} is not HOST:PORT with a port up to 65535, like 127.0.0.1:7411 or [::1]:7411",
                quote(text));
  return host_port{std::string{host}, static_cast<std::uint16_t>(*port)};
}

result<host_port> parse_advertised(const std::string& text, std::uint16_t port) {
  auto address = parse_address(text);
  address = address ? address : parse_address(text + ":0");
  if (!address || address->is_wildcard())
    return fail(errc::invalid_argument, "advertise: {} is neither a HOST nor a HOST:PORT to reach",
                quote(text));
  address->port = address->port != 0 ? address->port : port;
  return address;
}

} // namespace towpath
