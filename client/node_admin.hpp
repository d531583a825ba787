#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>
#include <towpath/experts/expert_settings.hpp>
#include <towpath/messages/purge.hpp>

#include <string>

namespace towpath {

/// The JSON that `towpath status --json` prints for the node at HOST:PORT. An empty `credentials`
/// means `TOWPATH_CREDENTIALS`, or else the user's default folder.
result<std::string> node_status(const std::string& address, const std::string& credentials = {},
                                duration timeout = std::chrono::seconds{5});

/// Removes the blocks that match from all tiers of all members, and from the stores in flight. It
/// returns once they would not come back after a crash. Nodes that are away catch up on their
/// return.
result<purge_counts> purge_node(const std::string& address, const purge_filter& filter,
                                const std::string& credentials = {},
                                duration timeout = std::chrono::hours{1});

/// Has a node that hosts experts take on more of its checkpoint, or give some up, while it serves.
/// Each returns how many experts that came to.
result<std::uint64_t> load_experts(const std::string& address, const expert_selection& which,
                                   const std::string& credentials = {},
                                   duration timeout = std::chrono::hours{1});
result<std::uint64_t> unload_experts(const std::string& address, const expert_selection& which,
                                     const std::string& credentials = {},
                                     duration timeout = std::chrono::hours{1});

} // namespace towpath
