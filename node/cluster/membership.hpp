#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>
#include <towpath/messages/frame.hpp>
#include <towpath/messages/members.hpp>
#include <towpath/transports/net/peer_link.hpp>

#include <functional>
#include <map>
#include <set>

namespace towpath {

/// Of all that nodes say to each other. A node works with peers from `oldest_peer_version` on.
inline constexpr std::uint16_t peer_version = 1;
inline constexpr std::uint16_t oldest_peer_version = 1;

/// Fails, naming both versions, unless each side is new enough for the other.
status check_peer_version(std::uint16_t version, std::uint16_t oldest);

/// Who is in the cluster: addresses and channels in; dials, frames and members out.
///
/// Two nodes share one channel, which either may dial. A node is a member from its hello until the
/// channel closes or falls silent. Each node decides that alone, so there is nothing to agree on.
class membership {
public:
  static constexpr duration heartbeat_interval = std::chrono::milliseconds{500};
  static constexpr duration longest_silence = std::chrono::seconds{3};

  /// A frame's call number is its topic.
  static constexpr std::uint64_t hello_topic = 1;
  static constexpr std::uint64_t heartbeat_topic = 2;
  /// Those from this one on are for the services.
  static constexpr std::uint64_t first_service_topic = 16;

  struct effects {
    /// Each is answered with `on_dialed`.
    std::vector<link_attempt> dials;
    /// Members that we have never reached at the address that they give. Each may be answered with
    /// `on_checked`.
    std::vector<member> checks;
    std::vector<std::pair<channel_id, frame>> frames;
    std::vector<channel_id> closes;
    /// What new members' services had to say, which comes before the change that they cause.
    std::vector<peer_message> greetings;
    bool members_changed = false;
  };

  /// `greeting` gives what our services tell a new member.
  membership(incarnation self, std::string address, std::function<byte_buffer()> greeting)
      : self_(self), address_(std::move(address)), greeting_(std::move(greeting)) {}

  /// The addresses that are tried for as long as they are listed. Members pass on others.
  void set_seeds(const std::set<std::string>& addresses, time_point now);

  /// Forgets an address that no name stands for any more, as soon as no member is there.
  void withdraw(const std::string& address);

  /// Who answers at the address that a member gives, which is where clients go for its blocks.
  void on_checked(const member& asked, const result<incarnation>& found, time_point now);

  /// Who answers at an address. Returns whether to open a channel to it, for `on_dialed`.
  bool on_reached(const std::string& address, incarnation found);
  void on_dialed(const std::string& address, const result<channel_id>& channel, time_point now);

  void on_opened(channel_id channel, time_point now);

  /// Returns whether the frame is from a member, and for a service.
  bool on_frame(channel_id channel, const frame& received, time_point now);
  void on_closed(channel_id channel, const error& reason, time_point now);

  void advance(time_point now);
  time_point next_wakeup() const;
  effects take_effects() { return std::exchange(effects_, {}); }

  std::vector<member> members() const;

  /// The addresses that have failed and lead to no member, each with the reason.
  std::vector<std::pair<std::string, std::string>> absent() const;

  /// Whether each known address has been reached or has failed.
  bool has_tried_all() const;

private:
  struct contact {
    /// It counts as open while the two nodes share a channel, whichever of them dialed.
    peer_link link;
    /// Who was there last.
    incarnation id{};
    bool is_seed = false;
    bool is_withdrawn = false;
    bool tried = false;
    time_point forget_at = never;
  };

  struct channel_state {
    /// Empty if the peer dialed.
    std::string dialed;
    time_point heard;
    std::optional<member> peer;
    /// Of two channels to one peer, both sides keep the lower: the dialer, and its number for it.
    std::pair<incarnation, channel_id> rank;
    /// Whether it is the other of two.
    bool spare = false;
    time_point check_at = never;
    bool failed_a_check = false;
  };

  bool is_present(const contact& each) const;
  void learn(const std::string& address, time_point now);
  status on_hello(channel_id channel, const frame& received, time_point now);
  void on_failed(const std::string& address, const error& reason, time_point now);
  void drop(channel_id channel, const error& reason, time_point now);
  std::vector<std::string> member_addresses() const;

  incarnation self_;
  std::string address_;
  std::function<byte_buffer()> greeting_;
  std::map<std::string, contact> contacts_;
  std::map<channel_id, channel_state> channels_;
  std::map<incarnation, channel_id> links_;
  time_point next_heartbeat_;
  std::uint64_t heartbeats_ = 0;
  effects effects_;
};

} // namespace towpath
