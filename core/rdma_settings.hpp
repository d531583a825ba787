#pragma once

#include <towpath/core/result.hpp>

#include <string>

namespace towpath {

/// How a node, a KV client, an expert router or a relay uses RDMA. docs/rdma.md describes each.
struct rdma_settings {
  /// The names of cards, with commas between. Empty means the fastest and nearest ones.
  std::string device;
  /// Zero means each card's first active port.
  int port = 0;
  /// -1 means the best GID, which is RoCE v2 with an address that routes.
  int gid_index = -1;
  /// For RoCE, four times the DSCP value of the network's lossless queue.
  int traffic_class = 0;
  int service_level = 0;
  /// Which entry of the port's table of partition keys to use.
  int pkey_index = 0;

  /// Checks what can be checked without a card.
  status validate() const;
};

} // namespace towpath
