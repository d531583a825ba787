#pragma once

#include <towpath/core/ids.hpp>
#include <towpath/core/result.hpp>
#include <towpath/core/wire.hpp>

#include <string>

namespace towpath {

/// Another node of the cluster, while we hear from it.
struct member {
  /// A member that comes back has another link, and must be told everything again.
  channel_id link{};
  incarnation id{};
  std::string address;
};

/// What the members said to one question.
struct member_answers {
  /// One that has left since is not listed.
  std::vector<std::pair<member, result<std::string>>> answers;
  /// The addresses that we try in vain, each with the reason.
  std::vector<std::pair<std::string, std::string>> absent;
};

/// Between two members' services. Those on one link arrive in order, until the link ends.
struct peer_message {
  channel_id link{};
  byte_buffer payload;
};

} // namespace towpath
