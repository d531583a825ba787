#pragma once

#include <towpath/relay/host.hpp>
#include <towpath/relay/operation_table.hpp>
#include <towpath/relay/protocol.hpp>
#include <towpath/relay/read_chooser.hpp>
#include <towpath/relay/slot_receiver.hpp>
#include <towpath/transports/net/peer_link.hpp>

#include <deque>

namespace towpath::detail::relay {

/// The receiving half of a relay: its gets, and one connection to each of their senders.
///
/// A get is safe to repeat until it is confirmed, so one whose link fails starts again on a new
/// link, or on the next path. A better path that has failed is tried again beside the gets.
///
/// Over shared memory, a get first tries to claim its put's slot, and asks in frames if that fails.
class fetcher {
public:
  fetcher(host& world, operation_table& operations, std::vector<std::string> path_names,
          incarnation self, std::uint32_t rank, std::shared_ptr<slot_receiver> direct)
      : host_(world), operations_(operations), path_names_(std::move(path_names)), self_(self),
        rank_(rank), direct_(std::move(direct)) {}
  fetcher(const fetcher&) = delete;
  fetcher& operator=(const fetcher&) = delete;
  ~fetcher() { stop_direct_gets(); }

  void start(get_order order);
  void release(operation_id borrow);

  /// See `slot_receiver`.
  void stop_direct_gets() { direct_->close(); }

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
  /// The number of the request to join, which no other call has.
  static constexpr std::uint64_t join_call = 0;

  using peer_key = std::pair<std::string, incarnation>;

  /// A path, and the device that a get writes to.
  using way = std::tuple<std::size_t, device_kind, int>;

  struct peer {
    peer_link connection;
    /// The channel that is opening or open. New gets use it.
    std::optional<link_id> link;
    std::set<operation_id> gets;
    /// Looks for a better path while gets go on over `link`, and the channel that it is opening.
    std::optional<peer_link> search;
    std::optional<link_id> search_link;
    /// Names the search, whose tickets may come after its end.
    std::uint64_t search_number = 0;
    /// A path that opens and then fails again is tried ever more rarely.
    backoff relapses{std::chrono::seconds{10}, std::chrono::minutes{5}};
    std::optional<time_point> returned_at;
    /// By path, the open channels that a better one has replaced. They stay open for their gets and
    /// for the next failure, and since the sender would take their end for ours.
    std::map<std::size_t, link_id> spares;
    /// Why the sender always has to stage for us.
    std::map<way, std::string> always_staged;
    /// The latest puts that it has granted, each with why it was staged, if it was.
    std::deque<std::pair<std::uint64_t, std::string>> latest_puts;
    /// For its contiguous sources, and for the others.
    std::array<read_chooser, 2> choosers{};
  };

  struct trial {
    std::size_t chooser = 0;
    bool wants_staging = false;
    time_point began;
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
    /// Why it asks the sender to stage, if it does.
    std::string staged_because;
    /// Set if it may either read in place or have the sender stage, and is timed.
    std::optional<trial> timed;
    bool has_tried_slot = false;
    /// Set while it has claimed the put's slot.
    std::shared_ptr<joined_slots> claimed_in;
    /// The offer's witness until it is pulled, and what that has brought.
    std::optional<remote_tensor> witness;
    std::uint64_t secret_seen = 0;
  };

  struct borrowed {
    link_id link;
    request release_notice;
  };

  static peer_key key_of(const relay_metadata& metadata) {
    return {metadata.address, metadata.sender};
  }

  /// Adds the sender if it is new, and goes on with a search that is due.
  peer& reach(const peer_key& key);
  void connect(const peer_key& key, time_point now);
  void on_connected(const peer_key& key);
  void advance_search(const peer_key& key, time_point now);
  void on_search_dialed(const peer_key& key, std::uint64_t number, const result<link_id>& link);
  void take_better_path(const peer_key& key);
  void end_search(const peer_key& key);
  void drop(link_id link);
  /// Starts again the gets that were on a link that has closed.
  void restart_gets(peer& sender, link_id link, const error& reason);
  void on_dialed(const peer_key& key, const result<link_id>& link);
  /// Unless `path_failed`, the sender's control port did.
  void on_attempt_failed(const peer_key& key, const error& reason, bool path_failed);
  void fail_peer(const peer_key& key, const error& reason);
  peer& peer_of(const get& work);
  void say_alive(link_id link);
  void join(link_id link);
  void leave(link_id link, const peer_key& sender);
  void on_joined(link_id link, const frame& received);
  /// Returns whether the get goes on by the slot, and so may have ended.
  bool claim(get& work);
  /// Comes after the last tensor.
  void confirm_claim(get& work);
  /// Returns whether it had a claim that was still good.
  static bool end_claim(get& work, slot_phase phase);
  /// Goes on with tensors that have been granted, unless staging them promises to be faster.
  void begin_reading(get& work);
  static bool reads_process(const get& work);
  void start_pull(get& work);
  void restart(get& work, const error& cause);
  void open(get& work);
  request request_for(const get& work, verb wanted) const;
  void ask(get& work, request message);
  status on_reply(get& work, reply answer);
  status lend(get& work);
  void proceed(get& work);
  void on_pulled(operation_id id, const std::shared_ptr<pull_request>& pull, const status& outcome);
  static way way_of(const get& work);
  void ask_for_staging(get& work, const pull_request& failed, const error& cause);
  void note_grant(const get& work);
  void stop(get& work, const error& reason);
  void end(get& work, const status& outcome, pooled_tensors tensors = {});

  host& host_;
  operation_table& operations_;
  std::vector<std::string> path_names_;
  incarnation self_;
  std::uint32_t rank_;
  std::shared_ptr<slot_receiver> direct_;
  std::uint64_t last_call_ = 0;
  std::map<peer_key, peer> peers_;
  /// The peers that have no open channel.
  std::set<peer_key> connecting_;
  /// Those whose search is in the middle of a round. Only a get starts one.
  std::set<peer_key> searching_;
  std::uint64_t last_search_ = 0;
  std::map<link_id, peer_key> links_;
  std::map<link_id, std::shared_ptr<joined_slots>> slots_;
  std::map<operation_id, get> gets_;
  std::map<std::uint64_t, operation_id> calls_;
  std::map<operation_id, borrowed> borrowed_;
};

} // namespace towpath::detail::relay
