#include <towpath/client/kv_actors.hpp>

#include <towpath/client/client_setup.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/process_setup.hpp>
#include <towpath/kv/client/client_actor.hpp>

namespace towpath {
namespace {

result<kv_client_settings> settings_at(const local_node& node, kv_model model,
                                       kv_cache_options options) {
  if (options.credentials.empty())
    options.credentials = node.credentials();
  return settings_for({}, std::move(model), options, node.endpoint());
}

} // namespace

result<kv_client_actor> spawn_kv_client(caf::actor_system& system, const std::string& address,
                                        kv_model model, const kv_cache_options& options) {
  return guarded_open([&]() -> result<kv_client_actor> {
    TOWPATH_TRY(settings, settings_for(address, std::move(model), options, nullptr));
    return kv::spawn_client(system, std::move(settings));
  });
}

result<kv_client_actor> spawn_kv_client(const local_node& node, kv_model model,
                                        const kv_cache_options& options) {
  return guarded_open([&]() -> result<kv_client_actor> {
    TOWPATH_TRY(settings, settings_at(node, std::move(model), options));
    return kv::spawn_client(node.supervisor().home_system(), std::move(settings), {},
                            node.supervisor());
  });
}

result<kv_worker_actor> spawn_kv_worker(caf::actor_system& system, const std::string& address,
                                        kv_model model, std::vector<kv_pool> pools,
                                        const kv_cache_options& options,
                                        const kv_worker_options& group) {
  return guarded_open([&]() -> result<kv_worker_actor> {
    TOWPATH_TRY(settings, settings_for(address, std::move(model), options, nullptr));
    TOWPATH_TRY(worker, worker_for(settings.geometry.model(), options, std::move(pools), group));
    return kv::spawn_client(system, std::move(settings), std::move(worker));
  });
}

result<kv_worker_actor> spawn_kv_worker(const local_node& node, kv_model model,
                                        std::vector<kv_pool> pools, const kv_cache_options& options,
                                        const kv_worker_options& group) {
  return guarded_open([&]() -> result<kv_worker_actor> {
    TOWPATH_TRY(settings, settings_at(node, std::move(model), options));
    TOWPATH_TRY(worker, worker_for(settings.geometry.model(), options, std::move(pools), group));
    return kv::spawn_client(node.supervisor().home_system(), std::move(settings), std::move(worker),
                            node.supervisor());
  });
}

} // namespace towpath
