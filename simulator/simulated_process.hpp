#pragma once

#include <towpath/client/kv_actors.hpp>
#include <towpath/client/remote_node.hpp>
#include <towpath/node/expert_router.hpp>
#include <towpath/relay/relay_actor.hpp>
#include <towpath/simulator/simulation.hpp>

namespace towpath::simulator {

class simulated_control;

/// One of your processes on a `simulated_cluster`'s network. Each function starts the shipped actor
/// that the free function of its name does, so your actors take the same handles as in production.
/// All of them freeze and die with the process. Its transports are named "shm" and "tcp".
class simulated_process {
public:
  process_id id() const { return id_; }

  /// Starts one of your own actors, as `caf::actor_system::spawn` does.
  template <class Body, class... Arguments>
  auto spawn(Body body, Arguments&&... arguments) const {
    auto actor = run_->system().spawn(std::move(body), std::forward<Arguments>(arguments)...);
    run_->assign(actor, id_);
    return actor;
  }

  result<kv_client_actor> spawn_kv_client(const std::string& address, kv_model model,
                                          const kv_cache_options& options = {}) const;
  result<kv_worker_actor> spawn_kv_worker(const std::string& address, kv_model model,
                                          std::vector<kv_pool> pools,
                                          const kv_cache_options& options = {},
                                          const kv_worker_options& group = {}) const;
  /// Of `options` it takes the pool's size, the rank and the world's size.
  result<relay_actor> spawn_relay(const relay_options& options) const;
  result<expert_router_actor> spawn_expert_router(const std::vector<expert_host>& hosts,
                                                  const experts_options& options = {}) const;
  remote_node spawn_remote_node(const std::string& address) const;
  credit_pool_actor spawn_remote_credit_pool(const std::string& address, std::string name) const;

private:
  friend class simulated_cluster;

  simulated_process(simulation& run, std::shared_ptr<simulated_control> control, process_id id)
      : run_(&run), control_(std::move(control)), id_(id) {}

  template <class Handle>
  Handle adopt(Handle actor) const;

  simulation* run_;
  std::shared_ptr<simulated_control> control_;
  process_id id_;
};

} // namespace towpath::simulator
