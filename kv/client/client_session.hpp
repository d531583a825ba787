#pragma once

#include <towpath/kv/client/node_transfers.hpp>
#include <towpath/messages/frame.hpp>

#include <map>
#include <set>

namespace towpath::kv {

enum class operation_id : std::uint64_t {};

error unknown_lease();

/// A client's logic for one node: calls, frames and finished transfers in; frames, transfers and
/// outcomes out.
///
/// Every operation ends exactly once. One whose transfer has begun ends only after that has, so
/// nothing touches its tensors afterwards.
class client_session {
public:
  struct transfer_order {
    operation_id operation;
    std::shared_ptr<transfer_request> request;
    time_point deadline;
  };

  struct ending {
    operation_id operation;
    result<kv_outcome> outcome;
    /// For a `locate`.
    locate_reply located;
    /// Why a load got fewer blocks than it was granted, if the client knows.
    miss_reason shortfall{};
  };

  /// For the owner to carry out. Frames are sent in order.
  struct effects {
    std::vector<frame> frames;
    std::vector<transfer_order> transfers;
    std::vector<ending> endings;

    bool empty() const { return frames.empty() && transfers.empty() && endings.empty(); }
  };

  explicit client_session(block_geometry geometry);

  operation_id submit(kv_call call, time_point now, call_share share = {});

  void cancel(operation_id id);

  /// Fails with `stale_handle` if the lease is not held.
  status release(lease_id id);

  /// Whether the caller still has this lease: it has neither released it nor stored with it.
  bool holds(lease_id id) const;

  void on_frame(const frame& received, time_point now);

  void on_members(const members_notice& notice);

  /// Corrects the node's figures, if a load of `keys` got fewer than the promised blocks.
  void report_shortfall(const kv_keys& keys, std::size_t loaded, load_promise promise);

  /// The transport did not send the request with this call number.
  void on_refused(std::uint64_t call, const error& reason);

  void on_transferred(operation_id id, result<transfer_report> report, time_point now);

  /// The channel is gone. Ends all operations, and fails all later ones.
  void on_lost(const error& reason);

  /// Applies deadlines, and sends heartbeats while leases are held.
  void advance(time_point now);

  time_point next_wakeup() const;

  effects take_effects() { return std::exchange(effects_, {}); }

  bool idle() const { return operations_.empty(); }
  bool holds_leases() const { return !leases_.empty(); }

  /// How many requests have been sent. Notices wait for nothing and are not counted.
  std::uint64_t round_trips() const { return round_trips_; }

private:
  using operation = node_operation;

  /// Has one function for each verb's reply.
  struct reply_handler;

  status start(operation_id id, operation& work, time_point now);
  const block_geometry& geometry_of(const operation& work) const;
  status take_lease(operation& work);
  void ask(operation_id id, operation& work, wire_verb verb, time_point now);
  void start_flushes();
  void send_request(operation_id id, operation& work, const request& message);
  void send_notice(const request& message);
  void on_grant(operation_id id, operation& work, granted_lease grant, time_point now);
  void use_lease(operation_id id, operation& work, time_point now);
  void end_round(operation_id id, operation& work, time_point now);
  void end_direct_round(operation_id id, operation& work, const result<transfer_report>& report,
                        time_point now);
  void give_back(operation& work);
  void stop(operation_id id, const error& reason);
  void succeed(operation_id id);
  void end(operation_id id, result<kv_outcome> outcome);

  block_geometry geometry_;
  block_key shape_;
  std::optional<error> lost_;
  incarnation node_{};
  bool node_takes_reports_ = false;
  bool files_have_failed_ = false;
  std::uint64_t last_number_ = 0;
  std::uint64_t round_trips_ = 0;
  std::map<operation_id, operation> operations_;
  std::map<std::uint64_t, operation_id> calls_;
  std::set<std::pair<time_point, operation_id>> deadlines_;
  /// Those that wait for earlier stores.
  std::set<operation_id> flushes_;
  tensor_binder binder_;
  client_leases leases_;
  effects effects_;
};

} // namespace towpath::kv
