#pragma once

#include <towpath/core/result.hpp>
#include <towpath/messages/expert_stats.hpp>
#include <towpath/messages/signatures.hpp>

namespace towpath {
namespace msg {

struct get_expert_stats {};

/// Loads or unloads experts while the host serves. The lists are as in an `expert_selection`.
struct change_experts {
  bool load = true;
  std::string layers;
  std::string ids;
  /// Internal. If there are any, these are meant instead.
  std::vector<expert_use> exactly;
};

struct experts_changed {
  /// How many were loaded or unloaded.
  result<std::uint64_t> count;
};

} // namespace msg

/// A node's expert host. To compute with its experts, use an `expert_router_actor`.
using expert_host_actor = caf::typed_actor<msg::call<msg::get_expert_stats, expert_stats>,
                                           msg::call<msg::change_experts, msg::experts_changed>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::get_expert_stats)
TOWPATH_LOCAL_MESSAGE(expert_stats)
TOWPATH_LOCAL_MESSAGE(msg::change_experts)
TOWPATH_LOCAL_MESSAGE(msg::experts_changed)
