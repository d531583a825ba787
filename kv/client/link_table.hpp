#pragma once

#include <towpath/kv/client/client_session.hpp>
#include <towpath/transports/net/peer_link.hpp>

namespace towpath::kv {

/// Names one try to connect, and the connection that comes of it. Never reused.
enum class link_id : std::uint64_t {};

/// How a client reaches nodes.
struct link_settings {
  /// Of its own node. The first that answers is taken.
  std::vector<std::string> addresses;
  /// The best first, and the one that was asked for, if any.
  std::vector<std::string> transports;
  std::string required;
  duration connect_timeout{};
};

struct dial_order {
  link_id link{};
  /// It replaces the link's earlier attempt.
  link_attempt attempt;
  /// Zero for the client's own node, which may be any run of it.
  incarnation holder{};
};

/// A client's connections: one to its own node, which is replaced when it fails, and one to each
/// holder that it reads from. Each has a session, which takes calls while it is still connecting.
/// A link that had to do without a better transport is replaced once that one works.
class link_table {
public:
  /// For copies between the caller's own pages. It leads nowhere, and never fails.
  static constexpr link_id no_node{};

  struct effects {
    std::vector<dial_order> dials;
    std::vector<std::pair<link_id, frame>> frames;
    std::vector<std::pair<link_id, client_session::transfer_order>> transfers;
    std::vector<std::pair<link_id, client_session::ending>> endings;
    /// These are over, and nothing uses their transports any more.
    std::vector<link_id> closes;
  };

  link_table(block_geometry geometry, link_settings settings);

  link_id home(time_point now);
  link_id holder(incarnation id, const std::string& address);

  /// False for a while after a holder has failed.
  bool is_usable(incarnation holder, time_point now) const;

  /// False only if the node has said that it is alone.
  bool may_have_members(link_id id) const;

  /// Null once the link is over.
  client_session* session(link_id id);

  /// Whether the link has led to a node, which then failed or began to stop.
  bool was_open(link_id id) const;

  /// Has `home` pass the link over. What is under way on it goes on.
  void retire(link_id id);

  /// The four events after this one are for a link's current attempt alone.
  bool is_current(link_id id, std::uint64_t attempt) const;
  void on_ticket(link_id id, time_point now);
  void on_opened(link_id id, time_point now);
  void on_frame(link_id id, const frame& received, time_point now);
  void on_closed(link_id id, const error& reason, time_point now);

  /// Ends all operations, and fails all later ones.
  void shut(const error& reason);

  /// Nothing until the first link has heard from its node, or has failed.
  const std::optional<status>& first_outcome() const { return first_outcome_; }

  /// The link to the client's own node, or `no_node`. Unlike `home`, it starts nothing.
  link_id current_home() const { return home_; }

  /// The address that answered, and the node's run there, which is zero until the node has said it.
  std::pair<std::string, incarnation> peer_of(link_id id) const;

  /// As errors name it.
  std::string name_of(link_id id) const;

  void advance(time_point now);
  time_point next_wakeup() const;

  /// A link that ends stays known until the next call, so that its endings can be dealt with.
  effects take_effects(time_point now);

  std::uint64_t round_trips() const;

private:
  struct link {
    client_session session;
    /// Zero for the client's own node.
    incarnation holder{};
    /// As errors name it until it has opened.
    std::string candidates;
    std::optional<peer_link> dialing;
    /// Empty until it has opened.
    std::string address;
    incarnation node{};
    bool lost = false;
    bool retired = false;
    std::optional<std::vector<incarnation>> members;
    std::vector<frame> unsent;
    /// When to ask a quiet node for a sign of life, and when to give up on that.
    time_point ping_at = never;
    time_point give_up_at = never;
    /// Until it opens: the link whose place it is to take, over a better transport.
    link_id replaces = no_node;
    bool replaced = false;
  };

  struct penalty {
    time_point until;
    backoff length{std::chrono::seconds{1}, std::chrono::seconds{30}};
  };

  link_id connect(std::vector<std::string> addresses, incarnation holder = {});
  void dial(link_id id, link& self, time_point now, effects& into);
  void look_for_better(link_id id, time_point now);
  bool is_in_use(link_id id) const;
  void lose(link_id id, const error& reason, time_point now);
  void on_members(link_id id, std::vector<incarnation> members, time_point now);

  block_geometry geometry_;
  link_settings settings_;
  std::map<link_id, link> links_;
  std::uint64_t last_link_ = 0;
  link_id home_ = no_node;
  /// A try to get back to an address that comes before the one in use.
  link_id better_home_ = no_node;
  time_point try_better_at_;
  std::map<incarnation, penalty> penalties_;
  std::optional<status> first_outcome_;
  bool shut_ = false;
  std::uint64_t past_round_trips_ = 0;
};

} // namespace towpath::kv
