#pragma once

#include <towpath/messages/control.hpp>
#include <towpath/messages/members.hpp>
#include <towpath/messages/transport_actor.hpp>

namespace towpath {
/// What the members said to one question.
struct member_answers {
  /// One that has left since is not listed.
  std::vector<std::pair<member, result<control::reply>>> answers;
  /// The addresses that we try in vain, each with the reason.
  std::vector<std::pair<std::string, std::string>> absent;
};

namespace msg {

/// From the KV leader, for its peer's.
struct send_to_leader {
  leader_topic topic{};
  peer_message content;
};

/// Makes a control call on every other member.
struct ask_members {
  control::request question;
  duration timeout{};
};

/// Asks what time a new purge is to have on all nodes.
struct stamp_purge {
  purge_filter filter;
};

struct purge_stamped {
  purge_record record;
};

/// Keeps a purge for the nodes that are away.
struct note_purge {
  purge_record record;
  /// When this node began it, by its own clock.
  wall_time begun_at;
};

/// A purge that was asked of this node has reached the members.
struct publish_purges {};

/// The list has been saved, or could not be.
struct purge_noted {
  status outcome;
};

/// From the KV leader, which reads the clock before any block gets a time from it.
struct clock_set_back {
  std::chrono::milliseconds step{};
};

} // namespace msg

/// The membership. Its channels lead to the other nodes.
using cluster_actor = transport_user::extend<
    msg::event<msg::send_to_leader>, msg::call<msg::stamp_purge, msg::purge_stamped>,
    msg::event<msg::publish_purges>, msg::call<msg::note_purge, msg::purge_noted>,
    msg::event<msg::clock_set_back>, msg::call<msg::ask_members, member_answers>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::send_to_leader)
TOWPATH_LOCAL_MESSAGE(msg::ask_members)
TOWPATH_LOCAL_MESSAGE(member_answers)
TOWPATH_LOCAL_MESSAGE(msg::stamp_purge)
TOWPATH_LOCAL_MESSAGE(msg::purge_stamped)
TOWPATH_LOCAL_MESSAGE(msg::note_purge)
TOWPATH_LOCAL_MESSAGE(msg::publish_purges)
TOWPATH_LOCAL_MESSAGE(msg::purge_noted)
TOWPATH_LOCAL_MESSAGE(msg::clock_set_back)
