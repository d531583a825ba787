#pragma once

#include <towpath/messages/pull.hpp>
#include <towpath/transports/arena_ranges.hpp>
#include <towpath/transports/rdma/connection.hpp>

// The messages that set up a channel's rails. They travel over a TCP channel.
//
// A dialer begins with an `offer` of version 1, whose frame says in its call number that the dialer
// speaks version 2. An inviter that speaks only version 1 sends an `answer`, and the channel has
// that one rail. Any other sends `cards` instead, and the dialer then offers each rail anew. Either
// side withdraws a rail that has failed with `rail_down`, and the dialer offers another later.
// `broken` ends the channel.
namespace towpath::rdma {

inline constexpr std::uint32_t first_version = 1;
inline constexpr std::uint32_t newest_version = 2;

enum class side_verb : std::uint32_t {
  offer = 1,
  answer = 2,
  broken = 3,
  cards = 4,
  rail_down = 5,
};

/// An inviter's arena, as its dialers reach it.
struct remote_arena {
  arena_shape shape;
  remote_place bytes;
  remote_place guards;
};

struct side_message {
  std::uint32_t version = first_version;
  side_verb verb{};
  error failure{errc{}};
  /// In version 1, only the queue pair for frames.
  rail_end from;
  /// In version 1, with the keys of one card.
  remote_arena exported;

  // The rest is not in version 1.
  rail_id id{};
  /// The inviter's card that an offer asks for.
  std::uint32_t card = 0;
  /// Of the inviter's cards.
  std::vector<gid> addresses;

  /// The newest version that the sender speaks.
  std::uint64_t newest = newest_version;

  frame encode() const;
  static result<side_message> decode(const frame& content);
};

/// Tells a dialer how to reach an exposed tensor. Version 1 has one rail, on the card `in_use`.
void write_keys(remote_tensor& into, const region& keys, std::uint32_t version, card_set in_use);
result<remote_place> read_keys(const remote_tensor& from, std::uint32_t version);

} // namespace towpath::rdma
