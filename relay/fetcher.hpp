#pragma once

#include <towpath/relay/host.hpp>
#include <towpath/relay/operation_table.hpp>
#include <towpath/relay/protocol.hpp>
#include <towpath/transports/net/peer_link.hpp>

namespace towpath::detail::relay {

/// The receiving half of a relay: its gets, and one connection to each of their senders.
///
/// A get is safe to repeat until it is confirmed, so one whose link fails starts again on a new
/// link, or on the next path.
class fetcher {
public:
  fetcher(host& world, operation_table& operations, std::vector<std::string> path_names,
          incarnation self, std::uint32_t rank)
      : host_(world), operations_(operations), path_names_(std::move(path_names)), self_(self),
        rank_(rank) {}

  void start(get_order order);
  void release(operation_id borrow);

  /// Whether we dialed this link, as opposed to inviting it.
  bool owns(link_id link) const { return links_.contains(link); }

  void on_opened(link_id link);
  void on_frame(link_id link, const frame& received);
  void on_refused(std::uint64_t call, const error& reason);
  void on_closed(link_id link, const error& reason);

  /// Makes the attempts to connect that are due.
  void advance(time_point now);
  time_point next_wakeup() const;

  std::optional<relay_route> route_to(const relay_metadata& sender) const;

private:
  using peer_key = std::pair<std::string, incarnation>;

  struct peer {
    peer_link connection;
    /// The channel that is opening or open.
    std::optional<link_id> link;
    std::set<operation_id> gets;
    /// By path, why the sender has to stage for us.
    std::map<std::size_t, std::string> staged_because;
  };

  struct get {
    get_order order;
    std::vector<std::uint64_t> offsets;
    /// Where the sender may know of this get.
    std::optional<link_id> link;
    std::uint64_t call = 0;
    verb asked{};
    reply granted;
    std::size_t index = 0;
    std::uint64_t position = 0;
    std::shared_ptr<pull_request> pull;
    std::optional<error> stopping;
    int tries = 0;
  };

  struct borrowed {
    link_id link;
    request release_notice;
  };

  void on_dialed(const peer_key& key, const result<link_id>& link);
  /// Unless `path_failed`, the sender's control port did.
  void on_attempt_failed(const peer_key& key, const error& reason, bool path_failed);
  void fail_peer(const peer_key& key, const error& reason);
  peer& peer_of(const get& work);
  void say_alive(link_id link);
  void restart(get& work, const error& cause);
  void open(get& work);
  request request_for(const get& work, verb wanted) const;
  void ask(get& work, request message);
  status on_reply(get& work, reply answer);
  status lend(get& work);
  void proceed(get& work);
  void on_pulled(operation_id id, const std::shared_ptr<pull_request>& pull, const status& outcome);
  void stop(get& work, const error& reason);
  void end(get& work, const status& outcome, pooled_tensors tensors = {});

  host& host_;
  operation_table& operations_;
  std::vector<std::string> path_names_;
  incarnation self_;
  std::uint32_t rank_;
  std::uint64_t last_call_ = 0;
  std::map<peer_key, peer> peers_;
  /// The peers that have no open channel.
  std::set<peer_key> connecting_;
  std::map<link_id, peer_key> links_;
  std::map<operation_id, get> gets_;
  std::map<std::uint64_t, operation_id> calls_;
  std::map<operation_id, borrowed> borrowed_;
};

} // namespace towpath::detail::relay
