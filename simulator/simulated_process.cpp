#include <towpath/simulator/simulated_process.hpp>

#include <towpath/client/client_setup.hpp>
#include <towpath/client/control_proxy.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/experts/router/router_actor.hpp>
#include <towpath/kv/client/client_actor.hpp>
#include <towpath/simulator/simulated_control.hpp>
#include <towpath/simulator/simulated_relay.hpp>

namespace towpath::simulator {
namespace {

client_environment environment_for(simulated_control& control, process_id process,
                                   const std::string& required) {
  auto world = control.environment_of(process, {"shm", "tcp"});
  world.required = required;
  return world;
}

} // namespace

template <class Handle>
Handle simulated_process::adopt(Handle actor) const {
  run_->assign(actor, id_);
  return actor;
}

result<kv_client_actor> simulated_process::spawn_kv_client(const std::string& address,
                                                           kv_model model,
                                                           const kv_cache_options& options) const {
  TOWPATH_TRY(settings, settings_for(address, std::move(model), options,
                                     environment_for(*control_, id_, options.require)));
  return adopt(kv::spawn_client(run_->system(), std::move(settings)));
}

result<kv_worker_actor> simulated_process::spawn_kv_worker(const std::string& address,
                                                           kv_model model,
                                                           std::vector<kv_pool> pools,
                                                           const kv_cache_options& options,
                                                           const kv_worker_options& group) const {
  TOWPATH_TRY(worker, worker_for(model, options, std::move(pools), group));
  TOWPATH_TRY(settings, settings_for(address, std::move(model), options,
                                     environment_for(*control_, id_, options.require)));
  return adopt(kv::spawn_client(run_->system(), std::move(settings), std::move(worker)));
}

result<relay_actor> simulated_process::spawn_relay(const relay_options& options) const {
  TOWPATH_TRY(world, relay_environment(*run_, *control_, id_, options));
  return start_relay(*run_, *control_, id_, std::move(world));
}

result<expert_router_actor>
simulated_process::spawn_expert_router(const std::vector<expert_host>& hosts,
                                       const experts_options& options) const {
  TOWPATH_TRY(router, detail::experts::spawn_router(
                          run_->system(), environment_for(*control_, id_, options.require), hosts,
                          options));
  return adopt(router);
}

remote_node simulated_process::spawn_remote_node(const std::string& address) const {
  return adopt(detail::spawn_remote_node(run_->system(), address, control_->make_client(id_)));
}

credit_pool_actor simulated_process::spawn_remote_credit_pool(const std::string& address,
                                                              std::string name) const {
  return adopt(detail::spawn_remote_credit_pool(run_->system(), address, std::move(name),
                                                control_->make_client(id_)));
}

} // namespace towpath::simulator
