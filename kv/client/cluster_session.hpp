#pragma once

#include <towpath/kv/client/link_table.hpp>

namespace towpath::kv {

/// A client's logic for a whole cluster. It asks its own node who holds a call's keys, and makes of
/// the call one part for each holder. A holder that fails costs only its blocks, and a call whose
/// own node fails starts again on another.
///
/// An operation ends only after all of its parts have.
class cluster_session {
public:
  struct transfer_order {
    operation_id operation;
    link_id link;
    client_session::transfer_order part;
  };

  struct effects {
    std::vector<dial_order> dials;
    std::vector<std::pair<link_id, frame>> frames;
    std::vector<transfer_order> transfers;
    std::vector<client_session::ending> endings;
    std::vector<link_id> closes;

    bool empty() const {
      return dials.empty() && frames.empty() && transfers.empty() && endings.empty() &&
             closes.empty();
    }
  };

  /// `request_prefix` starts the ids of the calls that have none.
  cluster_session(const block_geometry& geometry, link_settings settings,
                  std::string request_prefix);

  /// For the events of connections and transfers, and for the passing of time.
  link_table& links() { return links_; }

  operation_id submit(kv_call call, time_point now);
  void cancel(operation_id id);

  /// Fails with `stale_handle` if the lease is not held.
  status release(lease_id id);
  bool holds(lease_id id) const { return leases_.contains(id); }

  time_point next_wakeup() const;
  effects take_effects(time_point now);

private:
  struct part {
    link_id link{};
    holder_run run;
    lease_id lease{};
    std::optional<result<kv_outcome>> outcome;
    operation_id number{};
    /// The node that gave the lease, as errors name it. The link is gone once that node is lost.
    std::string node;
    miss_reason shortfall{};
  };

  enum class stage { waiting, locating, running };

  /// A node that has blocks of this client's stores, which no flush has covered yet.
  struct unflushed_node {
    std::string address;
    std::uint64_t blocks = 0;
  };

  struct operation {
    kv_call call;
    std::string request_id;
    time_point deadline;
    stage phase = stage::waiting;
    link_id home{};
    int starts = 0;
    bool cancelled = false;
    /// Whether its parts are stretches of the keys, of which only a leading run counts.
    bool in_runs = false;
    locate_reply located;
    std::vector<part> parts;
    /// What earlier rounds have loaded or pinned.
    std::uint32_t blocks = 0;
    std::vector<part> leases;
    /// What the client's own node has counted as found, when it named the holders.
    load_promise promise;
    /// For a flush. A part's `run.holder` is zero for the client's own node, and otherwise one more
    /// than a position in this list.
    std::vector<std::pair<incarnation, unflushed_node>> flushed;
  };

  void start(operation_id id, operation& work, time_point now);
  void start_leased(operation_id id, operation& work, time_point now);
  void add_part(operation_id id, operation& work, part next, call_share share, time_point now);
  void on_located(operation_id id, operation& work, time_point now);
  bool start_runs(operation_id id, operation& work, time_point now);
  link_id link_to(const operation& work, std::uint32_t holder);
  void on_part_ended(link_id link, client_session::ending ended, time_point now);
  void end_round(operation_id id, operation& work, time_point now);
  void end_runs(operation_id id, operation& work, time_point now);
  void on_failed(operation_id id, operation& work, const error& reason, time_point now);
  void give_back(std::span<const part> leases);
  void end(operation_id id, result<kv_outcome> outcome);
  void start_flushes(time_point now);
  void note_stored(incarnation node, const std::string& address, std::size_t blocks);
  void flush_other_nodes(operation_id id, operation& work, time_point now);
  void end_flush(operation_id id, operation& work);

  link_table links_;
  /// Whether this rank's loads count as a use.
  bool is_first_rank_;
  std::string request_prefix_;
  std::uint64_t last_number_ = 0;
  std::map<operation_id, operation> operations_;
  std::map<std::pair<link_id, operation_id>, operation_id> owners_;
  /// Those that wait for earlier stores to reach their node.
  std::set<operation_id> flushes_;
  std::map<incarnation, unflushed_node> unflushed_;
  std::map<lease_id, std::vector<part>> leases_;
  std::vector<client_session::ending> endings_;
};

} // namespace towpath::kv
