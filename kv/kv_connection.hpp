#pragma once

#include <towpath/core/ids.hpp>

#include <string>

namespace towpath {

/// How a client reaches its own node.
struct kv_connection {
  std::string address;
  std::string transport;
  /// Tells nodes apart that go by one address. It is zero for a node of the first release.
  incarnation node{};
};

} // namespace towpath
