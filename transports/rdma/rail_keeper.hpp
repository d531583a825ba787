#pragma once

#include <towpath/transports/rdma/side_protocol.hpp>

namespace towpath::rdma {

/// One side's part in setting up a channel's rails, and in replacing those that fail. It runs on
/// the channel's thread. An error ends the channel.
class rail_keeper {
public:
  /// What the channel gives its keeper. All of it outlives the keeper.
  struct context {
    const card_list& cards;
    connection& link;
    std::function<status(const side_message&)> tell;
  };

  /// What the two sides have agreed by the time that the first rail is proven.
  struct terms {
    std::uint32_t version = first_version;
    /// The inviter's arena, on the dialing side.
    remote_arena exported;
  };

  virtual ~rail_keeper() = default;

  /// Does what is due, and returns when to be called again.
  virtual result<time_point> advance(time_point now) = 0;
  virtual status on_message(const side_message& message, time_point now) = 0;
  virtual void on_proven(rail_id id) = 0;
  virtual status on_lost(const connection::loss& lost, time_point now) = 0;
  virtual const terms& agreed() const = 0;
};

/// A peer that takes longer to answer is taken for dead.
inline constexpr duration answer_timeout = std::chrono::seconds{10};

std::unique_ptr<rail_keeper> make_rail_dialer(rail_keeper::context channel);
std::unique_ptr<rail_keeper> make_rail_host(rail_keeper::context channel, remote_arena exported);

inline std::vector<gid> addresses_of(const card_list& cards) {
  std::vector<gid> addresses;
  addresses.reserve(cards.size());
  for (const auto& card : cards)
    addresses.push_back(card->address());
  return addresses;
}

} // namespace towpath::rdma
