#pragma once

#include <towpath/core/result.hpp>

#include <cstdint>
#include <string>

namespace towpath {

struct host_port {
  std::string host;
  std::uint16_t port = 0;

  std::string to_string() const;
};

/// Reads "HOST:PORT", with an IPv6 host in brackets.
result<host_port> parse_address(std::string_view text);

} // namespace towpath
