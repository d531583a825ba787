#pragma once

#include <towpath/kv/leader/placement/placement_protocol.hpp>
#include <towpath/messages/members.hpp>

#include <map>

namespace towpath::kv {

/// What a node keeps free, while it can pass blocks on, so that its stores need not wait for that.
constexpr std::uint64_t headroom_of(std::uint64_t memory_bytes) {
  return std::min(memory_bytes / 16, std::uint64_t{256} << 20U);
}

/// Another member, as placement sees it.
struct neighbour {
  member who;
  /// Nothing from a member of the first release, which takes no blocks.
  std::optional<peers::report> report;
  time_point reported_at;
  /// The offers that it has yet to answer, and when it last answered any, or got the first of
  /// these.
  std::size_t offers = 0;
  std::uint64_t offered_bytes = 0;
  time_point heard_at;
  /// When a handover to it last ended.
  time_point handed_at = time_point::min();
  /// After a refusal or a failure, it gets nothing until then, unless the node stops.
  time_point avoid_until;
  int failures = 0;

  bool takes_blocks() const { return report && report->takes_blocks != 0; }

  /// What it has free beyond `reserve`, once it has taken what it has been offered.
  std::uint64_t room(std::uint64_t reserve) const;

  /// The most that one offer to it should have, which is zero while it has enough under way.
  std::uint64_t window() const;
};

/// The other members: what each has reported, and the messages for them.
class neighbours {
public:
  /// Returns the links that have ended.
  std::vector<channel_id> set_members(const std::vector<member>& others);

  std::map<channel_id, neighbour>& all() { return all_; }
  const std::map<channel_id, neighbour>& all() const { return all_; }
  neighbour* find(channel_id link);

  /// A busy member reports this often, and an idle one never.
  duration report_interval() const;

  /// How long most of its blocks have gone unused by now.
  duration idle_time(const neighbour& other, time_point now) const;

  void send(channel_id link, const peers::message& content) {
    outgoing_.push_back({link, encode(content)});
  }
  std::vector<peer_message> take_outgoing() { return std::exchange(outgoing_, {}); }

private:
  std::map<channel_id, neighbour> all_;
  std::vector<peer_message> outgoing_;
};

} // namespace towpath::kv
