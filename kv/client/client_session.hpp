#pragma once

#include <towpath/kv/client/block_geometry.hpp>
#include <towpath/kv/kv_call.hpp>
#include <towpath/kv/protocol.hpp>
#include <towpath/messages/frame.hpp>
#include <towpath/messages/transfer.hpp>

#include <map>
#include <set>

namespace towpath::kv {

enum class operation_id : std::uint64_t {};

error unknown_lease();

/// What is one node's to do of a call, and what the call's thread knew of it.
struct call_share {
  /// For `pin` and `load`: only these keys, which a `locate` has counted as used.
  std::optional<std::pair<std::size_t, std::size_t>> keys;
  /// For `allocate` and `store`: how many leading blocks the cluster has.
  std::size_t cached = 0;
  /// If set, the call only asks who holds its keys.
  std::optional<locate_purpose> locate;
  std::string request_id;
};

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
    reply located;
  };

  /// For the owner to carry out. Frames are sent in order.
  struct effects {
    std::vector<frame> frames;
    std::vector<transfer_order> transfers;
    std::vector<ending> endings;

    bool empty() const { return frames.empty() && transfers.empty() && endings.empty(); }
  };

  explicit client_session(block_geometry geometry);

  operation_id submit(const kv_call& call, time_point now, call_share share = {});

  void cancel(operation_id id);

  /// Fails with `stale_handle` if the lease is not held.
  status release(lease_id id);

  /// Whether the caller still has this lease: it has neither released it nor stored with it.
  bool holds(lease_id id) const;

  void on_frame(const frame& received, time_point now);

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
  struct held_lease {
    bool writable = false;
    kv_keys keys;
    reply grant;
    /// The key of its first block.
    std::size_t offset = 0;
  };

  struct operation {
    kv_verb verb{};
    kv_keys keys;
    duration timeout{};
    time_point deadline;
    block_geometry::binding binding;
    copy_kernels kernels{};
    gpu::access gpu;
    /// Whether it would read blocks from the disk tier's files itself.
    bool reads_files = false;
    /// The request that it awaits a reply to, if any.
    std::uint64_t call = 0;
    wire_verb asked{};
    lease_id lease{};
    /// Whether ending gives `lease` back.
    bool owns_lease = false;
    std::shared_ptr<const held_lease> granted;
    std::shared_ptr<transfer_request> transfer;
    /// Why it will end as soon as its transfer has.
    std::optional<error> stopping;
    kv_outcome outcome;
    /// What its next request is, and how many of the keys earlier rounds have dealt with.
    call_round round = call_round::first;
    std::size_t offset = 0;
    std::uint64_t purges = 0;
    bool another_round = false;
    std::size_t left_by_last_round = SIZE_MAX;
    /// A store's blocks that were removed while it copied them.
    std::size_t lost = 0;
    std::string from_tier;
    std::string to_tier;
    std::string group;
    std::function<void(std::size_t)> on_layer;
    call_share share;
    reply located;

    std::size_t end() const { return share.keys ? share.keys->second : keys.size(); }
  };

  status start(operation_id id, operation& work, const kv_call& call, time_point now);
  const block_geometry& geometry_of(const operation& work) const;
  status take_lease(operation& work, lease_id id);
  void ask(operation_id id, operation& work, wire_verb verb, time_point now);
  void start_flushes();
  void send_request(operation_id id, operation& work, const request& message);
  void send_notice(const request& message);
  status on_reply(operation_id id, operation& work, reply answer, time_point now);
  status on_grant(operation_id id, operation& work, reply grant, time_point now);
  void use_lease(operation_id id, operation& work, time_point now);
  void end_round(operation_id id, operation& work, time_point now);
  void end_direct_round(operation_id id, operation& work, const result<transfer_report>& report,
                        time_point now);
  static std::vector<std::uint32_t> damaged_blocks(const operation& work,
                                                   const transfer_report& report);
  std::size_t verify_load(const operation& work, const transfer_report& report);
  void give_back(operation& work);
  void stop(operation_id id, const error& reason);
  void succeed(operation_id id);
  void end(operation_id id, result<kv_outcome> outcome);

  block_geometry geometry_;
  block_key shape_;
  std::optional<error> lost_;
  bool files_have_failed_ = false;
  std::uint64_t last_number_ = 0;
  std::uint64_t round_trips_ = 0;
  std::map<operation_id, operation> operations_;
  std::map<std::uint64_t, operation_id> calls_;
  std::set<std::pair<time_point, operation_id>> deadlines_;
  /// Those that wait for earlier stores.
  std::set<operation_id> flushes_;
  /// Null for a lease that an operation owns.
  std::map<lease_id, std::shared_ptr<const held_lease>> leases_;
  duration heartbeat_interval_{};
  time_point next_heartbeat_ = never;
  effects effects_;
};

} // namespace towpath::kv
