#pragma once

#include <towpath/messages/cache_stats.hpp>
#include <towpath/messages/cluster_actor.hpp>
#include <towpath/messages/missed_purges.hpp>

namespace towpath {
namespace msg {

struct get_cache_stats {};

struct purge {
  purge_filter filter;
};

/// The blocks are gone in any case. After a failure, a tier has yet to erase its copies.
struct purged {
  result<purge_counts> counts;
};

struct catch_up {
  cluster_actor cluster;
  missed_purges purges;
};

struct members_changed {
  cluster_actor cluster;
  std::vector<member> members;
};

struct from_leader {
  leader_topic topic{};
  peer_message content;
};

/// Has the members take the node's most valuable blocks. The node serves on meanwhile.
struct hand_over {
  duration timeout{};
};

struct handed_over {};

/// Refuses new calls, and lets those under way end.
struct drain {};

} // namespace msg

/// The KV leader. Clients' calls reach it as frames.
using leader_actor = transport_user::extend<
    msg::call<msg::get_cache_stats, cache_stats>, msg::call<msg::purge, msg::purged>,
    msg::event<msg::catch_up>, msg::event<msg::members_changed>, msg::event<msg::from_leader>,
    msg::call<msg::hand_over, msg::handed_over>, msg::event<msg::drain>, msg::event<msg::wakeup>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::get_cache_stats)
TOWPATH_LOCAL_MESSAGE(cache_stats)
TOWPATH_LOCAL_MESSAGE(msg::purge)
TOWPATH_LOCAL_MESSAGE(msg::purged)
TOWPATH_LOCAL_MESSAGE(msg::catch_up)
TOWPATH_LOCAL_MESSAGE(msg::members_changed)
TOWPATH_LOCAL_MESSAGE(msg::from_leader)
TOWPATH_LOCAL_MESSAGE(msg::hand_over)
TOWPATH_LOCAL_MESSAGE(msg::handed_over)
TOWPATH_LOCAL_MESSAGE(msg::drain)
