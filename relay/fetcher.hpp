#pragma once

#include <towpath/relay/host.hpp>
#include <towpath/relay/operation_table.hpp>
#include <towpath/relay/protocol.hpp>

namespace towpath::detail::relay {

/// How a relay reaches one sender.
struct route {
  std::size_t path = 0;
  /// For each better path, why it is not used.
  std::vector<error> passed_over;
  /// Why the sender stages for us, if it has to.
  std::string staged_because;
};

struct relay_report {
  std::uint64_t pool_bytes = 0;
  std::uint64_t used_bytes = 0;
  std::uint64_t quarantined_bytes = 0;
  std::size_t operations = 0;
  std::optional<route> way;
  status audit;
};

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

  std::optional<route> route_to(const relay_metadata& sender) const;

private:
  using peer_key = std::pair<std::string, incarnation>;

  struct peer {
    route way;
    std::optional<link_id> link;
    bool open = false;
    bool connecting = false;
    int silent_tries = 0;
    std::set<operation_id> gets;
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

  void connect(const peer_key& key);
  void on_dialed(const peer_key& key, const result<link_id>& link);
  void pass_over(const peer_key& key, const error& reason);
  void fail_peer(const peer_key& key, const error& reason);
  peer& peer_of(const get& work);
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
  std::map<link_id, peer_key> links_;
  std::map<operation_id, get> gets_;
  std::map<std::uint64_t, operation_id> calls_;
  std::map<operation_id, borrowed> borrowed_;
};

} // namespace towpath::detail::relay
