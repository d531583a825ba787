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

/// Between two members' services. Those on one link arrive in order, until the link ends.
struct peer_message {
  channel_id link{};
  byte_buffer payload;
};

/// Which part of a member's KV leader a message is for.
enum class leader_topic : std::uint8_t { directory, placement };

} // namespace towpath
