#include <towpath/node/local_node.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/process_setup.hpp>
#include <towpath/kv/client/client_actor.hpp>
#include <towpath/node/node_actors.hpp>
#include <towpath/node/server.hpp>

namespace towpath {

result<local_node> local_node::spawn(caf::actor_system& system, const node_config& config,
                                     std::function<void(const error&)> on_failure) {
  return start(system, config, needs_network(config), std::move(on_failure));
}

result<local_node> local_node::listen(caf::actor_system& system, const node_config& config,
                                      std::function<void(const error&)> on_failure) {
  return start(system, config, true, std::move(on_failure));
}

result<local_node> local_node::start(caf::actor_system& system, const node_config& config,
                                     bool listens, std::function<void(const error&)> on_failure) {
  const auto who = listens ? server::reach::control_port : server::reach::this_process;
  TOWPATH_TRY(started, server::start(config, who, std::move(on_failure), &system));
  local_node node;
  node.server_ = std::move(started);
  node.credentials_ = config.credentials;
  return node;
}

const std::string& local_node::address() const {
  return server_->address();
}

void local_node::share_credit_pool(std::string name, credit_pool_actor pool) const {
  server_->actors().credits->post(msg::share_credit_pool{std::move(name), std::move(pool)});
}

result<kv_client_actor> local_node::spawn_kv_client(kv_model model, kv_rank rank) const {
  return guarded_open([&]() -> result<kv_client_actor> {
    TOWPATH_TRY(geometry, kv::block_geometry::create(std::move(model), rank));
    TOWPATH_TRY(world, client_environment::create(credentials_, "shm", false, {}, endpoint()));
    return kv_client_actor{
        kv::spawn_client(supervisor().home_system(),
                         {std::move(geometry), {control_client::local_address}, std::move(world)},
                         {}, supervisor())};
  });
}

expert_host_actor local_node::experts() const {
  return server_->actors().experts.host;
}

caf::actor local_node::supervisor() const {
  return server_->actors().supervisor;
}

std::shared_ptr<control_endpoint> local_node::endpoint() const {
  return server_->endpoint();
}

} // namespace towpath
