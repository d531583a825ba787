#pragma once

#include <towpath/node/node_actors.hpp>
#include <towpath/simulator/simulated_control.hpp>
#include <towpath/simulator/simulated_node.hpp>
#include <towpath/simulator/simulated_storage.hpp>

namespace towpath::simulator {

inline constexpr std::uint32_t checkpoint_layers = 2;
inline constexpr std::uint32_t checkpoint_experts = 6;
inline constexpr std::uint32_t checkpoint_hidden = 24;

/// The files that `random_checkpoint` stands for.
detail::experts::file_opener open_random_checkpoint(std::uint64_t seed = 1);

struct simulated_node::parts {
  simulation& run;
  node_config config;
  std::shared_ptr<simulated_control> control;
  /// Only a member of a cluster has the network's transports.
  bool is_member = false;
  std::shared_ptr<simulated_storage> storage;
  std::shared_ptr<purge_log> purges;
  process_id process{};
  /// The executors of the slow tiers, which can hang while the node runs.
  std::vector<process_id> devices;
  std::shared_ptr<node_actors> actors;
  std::shared_ptr<const life_cycle> life;
  /// The processes that may hold its leases. A cluster's nodes share the list.
  std::shared_ptr<std::vector<process_id>> clients;
  std::optional<time_point> crashed_at;
  bool failure_reported = false;
  caf::actor_id first_gateway = 0;
  /// How far its machine's wall clock is off, which a restart does not change.
  std::shared_ptr<std::chrono::hours> clock_error = std::make_shared<std::chrono::hours>();

  /// Sets the wall clock right, or up to a day wrong, as the seed picks.
  void jump_clock() const;

  /// Starts a new run of the node, with what this one has kept on disk if it has run.
  result<simulated_node> start() const;
  node_environment environment();

  /// Null once the leader has ended.
  std::shared_ptr<const kv::leader_state> leader() const;

  /// Whether an actor has ended with no `crash_an_actor`, and while the process lived.
  bool has_crashed_unprovoked() const;

  status check_leaks() const;
  status check_bounds() const;
  status check_supervision() const;
};

} // namespace towpath::simulator
