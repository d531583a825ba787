#pragma once

#include <towpath/control/client_environment.hpp>
#include <towpath/kv/leader/placement/block_read.hpp>
#include <towpath/messages/signatures.hpp>
#include <towpath/transports/arena.hpp>

namespace towpath::kv {

/// The read touches the arena no more. It has the number of leading blocks that came whole.
struct blocks_read {
  result<std::size_t> current;
};

using reader_actor = caf::typed_actor<msg::call<block_read, blocks_read>>;

/// Starts the actor that copies blocks from the members' arenas into `memory`. It reaches a member
/// as any client does, and hangs up when it has nothing more to read there.
reader_actor spawn_block_reader(caf::actor_system& system, client_environment world,
                                std::shared_ptr<arena> memory);

} // namespace towpath::kv

TOWPATH_LOCAL_MESSAGE(kv::block_read)
TOWPATH_LOCAL_MESSAGE(kv::blocks_read)
