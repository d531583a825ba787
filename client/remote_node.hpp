#pragma once

#include <towpath/experts/expert_settings.hpp>
#include <towpath/messages/credit_pool_actor.hpp>
#include <towpath/messages/purge.hpp>

namespace towpath {
namespace msg {

struct node_status_request {
  duration timeout = std::chrono::seconds{5};
};

struct node_status_reply {
  /// What `towpath status --json` prints.
  result<std::string> json;
};

/// As `purge_node`.
struct purge_request {
  purge_filter filter;
  duration timeout = std::chrono::hours{1};
};

struct purge_reply {
  result<purge_counts> counts;
};

/// As `load_experts` and `unload_experts`.
struct load_experts_request {
  expert_selection which;
  duration timeout = std::chrono::hours{1};
};

struct unload_experts_request {
  expert_selection which;
  duration timeout = std::chrono::hours{1};
};

struct change_experts_reply {
  /// How many experts that came to.
  result<std::uint64_t> count;
};

} // namespace msg

/// The control of a running node, of this release or the last. Requests have their own deadlines,
/// so they can be sent with `caf::infinite`.
using remote_node =
    caf::typed_actor<msg::call<msg::node_status_request, msg::node_status_reply>,
                     msg::call<msg::purge_request, msg::purge_reply>,
                     msg::call<msg::load_experts_request, msg::change_experts_reply>,
                     msg::call<msg::unload_experts_request, msg::change_experts_reply>>;

/// Starts an actor in `system` that stands for the node at HOST:PORT. It connects when it is asked
/// something, and so outlives the node's restarts. It ends when its last handle is dropped. An
/// empty `credentials` means `TOWPATH_CREDENTIALS`, or else the user's default folder.
result<remote_node> spawn_remote_node(caf::actor_system& system, const std::string& address,
                                      const std::string& credentials = {});

/// The same for a credit pool that the node shares, by `local_node::share_credit_pool`. A holder's
/// credits return when it ends, when this actor does, and when the connection to the node is lost.
/// `get_credit_stats` fails with a `caf::error` if the pool cannot be reached.
result<credit_pool_actor> spawn_remote_credit_pool(caf::actor_system& system,
                                                   const std::string& address, std::string name,
                                                   const std::string& credentials = {});

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::node_status_request)
TOWPATH_LOCAL_MESSAGE(msg::node_status_reply)
TOWPATH_LOCAL_MESSAGE(msg::purge_request)
TOWPATH_LOCAL_MESSAGE(msg::purge_reply)
TOWPATH_LOCAL_MESSAGE(msg::load_experts_request)
TOWPATH_LOCAL_MESSAGE(msg::unload_experts_request)
TOWPATH_LOCAL_MESSAGE(msg::change_experts_reply)
