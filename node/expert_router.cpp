#include <towpath/node/expert_router.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/process_setup.hpp>
#include <towpath/experts/router/router_actor.hpp>
#include <towpath/node/builtin_backends.hpp>

namespace towpath {

result<expert_router_actor> spawn_expert_router(caf::actor_system& system,
                                                const std::vector<expert_host>& hosts,
                                                const experts_options& options) {
  return guarded_open([&]() -> result<expert_router_actor> {
    register_builtin_backends();
    TOWPATH_TRY(world, client_environment::create(options.credentials, options.require, options.tls,
                                                  options.rdma, nullptr));
    return detail::experts::spawn_router(system, std::move(world), hosts, options);
  });
}

result<expert_router_actor> spawn_expert_router(const local_node& node,
                                                const experts_options& options) {
  return guarded_open([&]() -> result<expert_router_actor> {
    const auto& credentials =
        options.credentials.empty() ? node.credentials() : options.credentials;
    TOWPATH_TRY(world, client_environment::create(credentials, options.require, options.tls,
                                                  options.rdma, node.endpoint()));
    const auto supervisor = node.supervisor();
    return detail::experts::spawn_router(supervisor.home_system(), std::move(world),
                                         {{control_client::local_address}}, options, supervisor);
  });
}

} // namespace towpath
