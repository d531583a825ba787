#pragma once

#include <towpath/node/node_config.hpp>
#include <towpath/transports/net/address.hpp>

namespace towpath {

/// What other machines are told to reach a node by, whose control port is at `bound`. On all
/// interfaces, that is the address from which this machine routes to what the node joins.
result<host_port> advertised_address(const cluster_settings& settings, const host_port& bound);

} // namespace towpath
