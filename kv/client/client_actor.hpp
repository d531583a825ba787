#pragma once

#include <towpath/kv/client/block_geometry.hpp>
#include <towpath/kv/kv_client_actor.hpp>
#include <towpath/messages/transport_actor.hpp>

namespace towpath::kv {

/// Where a client gets its ticket, and the I/O actor through which it dials.
struct client_route {
  transport_actor node_io;
  transport_user leader;
  transport_actor own_io;
};

kv_client_actor spawn_client(caf::actor_system& system, block_geometry geometry,
                             client_route route);

} // namespace towpath::kv
