#pragma once

// The KV cache as actors in a system of the caller's, which needs no modules or settings for them.
// Spawning does not wait for a node: the first calls do. An actor ends on an exit message, with its
// `local_node`, or when its last handle is dropped and it has nothing left to do.

#include <towpath/client/kv_worker.hpp>
#include <towpath/kv/kv_worker_actor.hpp>
#include <towpath/node/local_node.hpp>

namespace towpath {

/// `address` is as for `kv_cache::connect`.
result<kv_client_actor> spawn_kv_client(caf::actor_system& system, const std::string& address,
                                        kv_model model, const kv_cache_options& options = {});

/// In the node's system. It also reads from the other members of the node's cluster.
result<kv_client_actor> spawn_kv_client(const local_node& node, kv_model model,
                                        const kv_cache_options& options = {});

/// Each also registers `pools`, and joins the group in the background, whatever
/// `group.wait_for_group` says.
result<kv_worker_actor> spawn_kv_worker(caf::actor_system& system, const std::string& address,
                                        kv_model model, std::vector<kv_pool> pools,
                                        const kv_cache_options& options = {},
                                        const kv_worker_options& group = {});
result<kv_worker_actor> spawn_kv_worker(const local_node& node, kv_model model,
                                        std::vector<kv_pool> pools,
                                        const kv_cache_options& options = {},
                                        const kv_worker_options& group = {});

} // namespace towpath
