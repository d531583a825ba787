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
};

struct experts_changed {
  result<std::uint64_t> count;
};

} // namespace msg

/// The expert host. Routers' calls reach it as frames.
using expert_host_actor =
    transport_user::extend<msg::call<msg::get_expert_stats, expert_stats>,
                           msg::call<msg::change_experts, msg::experts_changed>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::get_expert_stats)
TOWPATH_LOCAL_MESSAGE(expert_stats)
TOWPATH_LOCAL_MESSAGE(msg::change_experts)
TOWPATH_LOCAL_MESSAGE(msg::experts_changed)
