#pragma once

#include <towpath/kv/client/block_geometry.hpp>
#include <towpath/kv/client/client_leases.hpp>
#include <towpath/kv/kv_call.hpp>
#include <towpath/messages/transfer.hpp>

namespace towpath::kv {

/// One node's share of a call, and what the client has learned about the call from the cluster.
struct call_share {
  /// For `pin` and `load`: only these keys, which a `locate` has counted as used.
  std::optional<std::pair<std::size_t, std::size_t>> keys;
  /// For `allocate` and `store`: how many leading blocks the cluster has.
  std::size_t cached = 0;
  /// If set, the call only asks who holds its keys.
  std::optional<locate_purpose> locate;
  std::string request_id;
};

/// For the report of a load that gets fewer blocks than a node has counted as found.
struct load_promise {
  std::size_t blocks = 0;
  /// `never_seen` if the client cannot tell.
  miss_reason broken_by{};

  /// Takes the reason from the error that ended the load. False if that was the caller's doing.
  bool blame(const error& failure);
};

/// One call on one node, from `client_session::submit` until it ends. Its `lease` is the caller's
/// at first, and then that of each round.
struct node_operation : kv_call {
  time_point deadline;
  block_geometry::binding binding;
  copy_kernels kernels{};
  /// Whether it would read blocks from the disk tier's files itself.
  bool reads_files = false;
  /// The request that it awaits a reply to, if any.
  std::uint64_t call = 0;
  wire_verb asked{};
  /// Whether ending gives `lease` back.
  bool owns_lease = false;
  std::shared_ptr<const granted_lease> granted;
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
  call_share share;
  locate_reply located;
  load_promise promise;

  std::size_t end() const { return share.keys ? share.keys->second : keys.size(); }

  /// The verb as errors name it.
  std::string_view name() const;
  wire_verb first_request() const;
  bool writes() const { return verb == kv_verb::allocate || verb == kv_verb::store; }
  bool moves_bytes() const { return verb == kv_verb::load || verb == kv_verb::store; }
  copy_direction direction() const {
    return writes() ? copy_direction::pack : copy_direction::unpack;
  }
  error timed_out(bool copying) const;
};

} // namespace towpath::kv
