#include <towpath/client/client_setup.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/kv/limits.hpp>

namespace towpath {

result<kv_client_settings> settings_for(const std::string& address, kv_model model,
                                        const kv_cache_options& options,
                                        std::shared_ptr<control_endpoint> local) {
  backends();
  const auto where = local ? control_client::local_address : address;
  TOWPATH_TRY(world, client_environment::create(options.credentials, options.require, options.tls,
                                                options.rdma, std::move(local)));
  return settings_for(where, std::move(model), options, std::move(world));
}

result<kv_client_settings> settings_for(const std::string& address, kv_model model,
                                        const kv_cache_options& options, client_environment world) {
  TOWPATH_TRY(geometry, kv::block_geometry::create(std::move(model), options.rank, options.stage));
  auto addresses = split(address, ',');
  for (const auto& each : addresses)
    TOWPATH_CHECK(world.check_address(each));
  return kv_client_settings{std::move(geometry), std::move(addresses), std::move(world),
                            options.connect_timeout};
}

result<kv_worker_parts> worker_for(const kv_model& model, const kv_cache_options& client,
                                   std::vector<kv_pool> pools, const kv_worker_options& options) {
  TOWPATH_TRY(registered, kv_pools::create(model, client.rank, std::move(pools), client.stage));
  if (options.group.empty() && client.rank.world_size == 1)
    return kv_worker_parts{std::move(registered)};
  TOWPATH_TRY(no_keys, kv_keys::from_tokens(model, {}));
  const auto name = options.group.empty() ? model.name : options.group;
  return kv_worker_parts{
      std::move(registered),
      kv_call{.verb = kv_verb::join,
              .keys = no_keys,
              .timeout = options.group_timeout,
              .group = client.stage == 0 ? name : fmt::format("{}, stage {}", name, client.stage)}};
}

result<control::purge> purge_request(const purge_filter& filter) {
  if (filter.model == "")
    return fail(errc::invalid_argument, "the model to purge is empty; leave it out to mean all");
  if (std::max(filter.model.value_or("").size() / 2, filter.tenant.value_or("").size()) >
      kv::max_name_bytes)
    return fail(errc::invalid_argument, "a name has at most {} bytes", kv::max_name_bytes);
  return control::purge{.record = {filter}};
}

} // namespace towpath
