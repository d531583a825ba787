#pragma once

#include <towpath/core/result.hpp>

#include <cstdint>
#include <string>

namespace towpath {

struct host_port {
  std::string host;
  std::uint16_t port = 0;

  std::string to_string() const;
  bool is_wildcard() const { return host == "0.0.0.0" || host == "::"; }
  bool is_ipv6() const { return host.find(':') != std::string::npos; }
  /// Whether the host is an address, and no name.
  bool is_numeric() const;
  /// Whether the host is a loopback address, or a name that is reserved for one.
  bool is_loopback() const;
};

/// Reads "HOST:PORT", with an IPv6 host in brackets.
result<host_port> parse_address(std::string_view text);

/// Reads "HOST:PORT", or "HOST" for one with `port`.
result<host_port> parse_advertised(const std::string& text, std::uint16_t port);

} // namespace towpath
