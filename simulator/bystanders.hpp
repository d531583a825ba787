#pragma once

#include <towpath/simulator/scripted_actor.hpp>
#include <towpath/simulator/simulated_cluster.hpp>

#include <map>
#include <set>

namespace towpath::simulator {

/// Checks that harm stays local. Each node has a client that no fault is aimed at. For as long as
/// that node runs and can be reached, the client's lookups and loads must succeed, if only with a
/// miss, whatever becomes of the other nodes, the other clients and the slow tiers.
class bystanders : public std::enable_shared_from_this<bystanders> {
public:
  bystanders(simulation& run, simulated_cluster cluster)
      : run_(run), cluster_(std::move(cluster)) {}

  void start();

  /// Has the client of a node make a call, if that node is well.
  void act();

  bool is_idle() const;

  /// Those that succeeded while another node was frozen, dead or cut off.
  std::size_t calls_beside_a_fault() const { return calls_beside_a_fault_; }

private:
  struct client {
    simulated_node node;
    process_id process;
    kv_client_actor actor;
    scripted_actor caller;
    std::optional<time_point> node_crashed_at;
    /// Set for good once its own node has been harmed.
    bool excused = false;
    /// By when each call that is under way must have ended.
    std::multiset<time_point> due;
  };

  std::shared_ptr<client> client_of(std::size_t at);
  bool is_within_reach(const simulated_node& node, process_id from) const;
  bool is_excused(client& each) const;
  void on_ended(client& caller, const result<kv_outcome>& outcome);
  status check_delays() const;

  simulation& run_;
  simulated_cluster cluster_;
  std::map<std::size_t, std::shared_ptr<client>> clients_;
  std::size_t calls_beside_a_fault_ = 0;
};

} // namespace towpath::simulator
