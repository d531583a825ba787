#pragma once

// From the public options to what the state classes take, for the client API and the actors alike.

#include <towpath/client/kv_worker.hpp>
#include <towpath/kv/client/kv_driver.hpp>

namespace towpath {

/// With a `local` node, `address` is not used.
result<kv_client_settings> settings_for(const std::string& address, kv_model model,
                                        const kv_cache_options& options,
                                        std::shared_ptr<control_endpoint> local);

result<kv_client_settings> settings_for(const std::string& address, kv_model model,
                                        const kv_cache_options& options, client_environment world);

result<kv_worker_parts> worker_for(const kv_model& model, const kv_cache_options& client,
                                   std::vector<kv_pool> pools, const kv_worker_options& options);

result<control::purge> purge_request(const purge_filter& filter);

} // namespace towpath
