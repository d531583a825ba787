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
  peer_message content;
};

/// Makes a control call on every other member.
struct ask_members {
  control::request question;
  duration timeout{};
};

/// Keeps a purge for the nodes that are away.
struct note_purge {
  purge_record record;
  /// Whether it was asked of this node, and has reached the members.
  bool publish = false;
};

} // namespace msg

/// The membership. Its channels lead to the other nodes.
using cluster_actor =
    transport_user::extend<msg::event<msg::send_to_leader>, msg::event<msg::note_purge>,
                           msg::call<msg::ask_members, member_answers>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::send_to_leader)
TOWPATH_LOCAL_MESSAGE(msg::ask_members)
TOWPATH_LOCAL_MESSAGE(member_answers)
TOWPATH_LOCAL_MESSAGE(msg::note_purge)
