#pragma once

#include <towpath/messages/expert_stats.hpp>
#include <towpath/messages/transport_actor.hpp>

namespace towpath {
namespace msg {

struct get_expert_stats {};

/// The lists are as in an `expert_selection`.
struct change_experts {
  bool load = true;
  std::string layers;
  std::string ids;
  /// If there are any, these are meant instead.
  std::vector<expert_use> exactly;
};

struct experts_changed {
  result<std::uint64_t> count;
};

/// The addresses that the host passes on to its routers: its own, and its model's other hosts'.
struct set_expert_peers {
  std::vector<std::string> addresses;
};

} // namespace msg

/// The expert host. Routers' calls reach it as frames.
using expert_host_actor =
    transport_user::extend<msg::call<msg::get_expert_stats, expert_stats>,
                           msg::call<msg::change_experts, msg::experts_changed>,
                           msg::event<msg::set_expert_peers>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::get_expert_stats)
TOWPATH_LOCAL_MESSAGE(expert_stats)
TOWPATH_LOCAL_MESSAGE(msg::change_experts)
TOWPATH_LOCAL_MESSAGE(msg::experts_changed)
TOWPATH_LOCAL_MESSAGE(msg::set_expert_peers)
