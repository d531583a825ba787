#pragma once

#include <towpath/actors/liveness.hpp>
#include <towpath/kv/prefix_index.hpp>
#include <towpath/messages/frame.hpp>

#include <list>

namespace towpath::kv {

struct leader_config {
  std::string tier_name;
  std::uint64_t capacity = 0;
  /// The most that one client may hold for writing, and so the most that its hanging can cost.
  std::uint64_t client_write_limit = UINT64_MAX;
  duration lease_timeout = std::chrono::seconds{3};
  std::function<wall_time()> wall_clock = [] {
    return std::chrono::floor<std::chrono::milliseconds>(std::chrono::system_clock::now());
  };
};

/// The leader's logic: clients' frames in, replies out. It keeps their leases, and a fair queue of
/// the stores that wait for room.
class leader_state {
public:
  /// A reply to send. With an order, the tier carries that out first and supplies the locations.
  struct outgoing {
    channel_id client{};
    std::uint64_t call = 0;
    reply content;
    std::optional<tier_order> order;
  };

  leader_state(leader_config config, std::unique_ptr<eviction_policy> policy);

  void on_opened(channel_id client) { clients_.try_emplace(client); }

  /// Fails if the client has broken the protocol. Its channel should then be closed.
  status on_frame(channel_id client, const frame& received, time_point now);

  /// The client can no longer touch the arena, so all that it held comes back.
  void on_closed(channel_id client, time_point now);

  /// Applies deadlines, and deals with hung clients.
  void advance(time_point now);

  time_point next_wakeup() const;

  std::vector<outgoing> take_outgoing() { return std::exchange(outgoing_, {}); }

  cache_stats stats() const;

  /// Recounts everything, and describes the first inconsistency. For tests and the simulator.
  status audit() const;

  struct holdings {
    std::size_t pins = 0;
    std::size_t allocations = 0;
    std::uint64_t quarantined_bytes = 0;
  };

  holdings held_by(channel_id client) const;

  const prefix_index& index() const { return index_; }

private:
  struct lease {
    std::vector<block_id> blocks;
    /// The cells that the holder may write. Empty for a pin.
    std::vector<std::uint32_t> part;
    std::uint64_t write_bytes = 0;
    bool quarantined = false;
  };

  struct client_state {
    std::map<lease_id, lease> leases;
    std::uint64_t write_bytes = 0;
    std::size_t leased_blocks = 0;
  };

  struct pending_store {
    channel_id client;
    std::uint64_t call;
    request wanted;
    time_point deadline;
  };

  enum class attempt { answered, waits_for_room, waits_for_own_limit };

  struct allocation;

  status dispatch(channel_id client, std::uint64_t call, request wanted, time_point now);
  reply probe(const request& wanted);
  status admit_lease(const client_state& holder, const request& wanted) const;
  void pin(channel_id client, std::uint64_t call, const request& wanted, time_point now);
  void allocate(pending_store store, time_point now);
  attempt try_allocate(const pending_store& store, bool may_take_room, time_point now);
  allocation claim_blocks(const request& wanted, std::uint64_t write_bytes, bool may_take_room);
  status commit(channel_id client, std::uint64_t call, const request& wanted);
  void report_damage(const client_state& holder, const request& report);
  void grant(channel_id client, std::uint64_t call, lease lent, reply content, tier_order order,
             time_point now);
  void end_lease(channel_id client, lease_id id, bool committed = false);
  void on_hung(channel_id client);
  void serve_queue(time_point now);
  void refuse(channel_id client, std::uint64_t call, error reason);

  leader_config config_;
  prefix_index index_;
  liveness liveness_;
  std::map<channel_id, client_state> clients_;
  std::list<pending_store> queue_;
  bool queue_waits_for_room_ = false;
  bool queue_may_move_ = false;
  cache_counters counters_;
  std::vector<outgoing> outgoing_;
};

} // namespace towpath::kv
