#pragma once

#include <towpath/messages/cache_stats.hpp>
#include <towpath/messages/purge.hpp>
#include <towpath/messages/transport_actor.hpp>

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

} // namespace msg

/// The KV leader. Clients' calls reach it as frames.
using leader_actor =
    transport_user::extend<msg::call<msg::get_cache_stats, cache_stats>,
                           msg::call<msg::purge, msg::purged>, msg::event<msg::wakeup>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::get_cache_stats)
TOWPATH_LOCAL_MESSAGE(cache_stats)
TOWPATH_LOCAL_MESSAGE(msg::purge)
TOWPATH_LOCAL_MESSAGE(msg::purged)
