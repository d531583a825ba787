#include <towpath/node/config/tier_list.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/setting_values.hpp>
#include <towpath/kv/tiers/disk/disk_tier.hpp>
#include <towpath/kv/tiers/s3/s3_target.hpp>
#include <towpath/kv/tiers/tier_registry.hpp>

#include <algorithm>

namespace towpath {
namespace {

// Each tier has an index, threads and a copy of every block.
constexpr std::size_t max_tiers = 16;

void add_list(tier_settings& tier, std::string_view key, const std::vector<std::string>& items) {
  for (std::size_t at = 0; at < items.size(); ++at)
    tier.settings[fmt::format("{}.{}", key, at)] = items[at];
}

std::vector<tier_settings> with_short_forms(const node_config& config) {
  auto tiers = config.tiers;
  if (const auto& disk = config.disk; !disk.directories.empty()) {
    tiers.push_back({"disk",
                     disk.size,
                     {{"io", disk.io},
                      {"io_uring", disk.io_uring ? "true" : "false"},
                      {"direct", disk.direct ? "true" : "false"}},
                     disk.wait,
                     disk.only_reused});
    add_list(tiers.back(), "path", disk.directories);
  }
  if (const auto& s3 = config.s3; !s3.url.empty()) {
    tiers.push_back({"s3",
                     s3.size,
                     {{"url", s3.url},
                      {"endpoint", s3.endpoint},
                      {"region", s3.region},
                      {"profile", s3.profile},
                      {"worker_id", std::to_string(s3.worker_id)}}});
    add_list(tiers.back(), "endpoints", s3.endpoints.value_or(std::vector<std::string>{}));
  }
  return tiers;
}

/// A short form is checked even if its tier is off, since the rest of it may be missing by mistake.
status check_short_forms(const node_config& config) {
  if (config.disk.wait < duration::zero() || config.disk.wait > std::chrono::hours{24})
    return fail(errc::invalid_argument, "disk_wait cannot be negative, nor over 24h");
  TOWPATH_CHECK(kv::disk::check_settings(config.disk));
  return kv::s3::check_settings(config.s3);
}

} // namespace

result<std::vector<tier_settings>> tiers_of(const node_config& config) {
  TOWPATH_CHECK(check_short_forms(config));
  auto tiers = with_short_forms(config);
  if (tiers.size() > max_tiers)
    return fail(errc::invalid_argument, "the node has {} tiers; the limit is {}", tiers.size(),
                max_tiers);
  for (const auto& tier : tiers)
    if (std::ranges::count(tiers, tier.name, &tier_settings::name) > 1)
      return fail(errc::invalid_argument, "the {} tier is given twice; a node has one of each kind",
                  tier.name);
  for (const auto& tier : tiers)
    TOWPATH_CHECK(kv::check_tier(tier));
  const auto order = backend_registry::global().names("tier", "store");
  std::ranges::sort(tiers, {}, [&order](const tier_settings& tier) {
    return std::ranges::find(order, tier.name) - order.begin();
  });
  return tiers;
}

std::string state_folder_of(const node_config& config) {
  for (const auto& tier : with_short_forms(config))
    if (const auto folders = list_in(tier.settings, "path");
        tier.name == "disk" && !folders.empty())
      return folders[0];
  return {};
}

} // namespace towpath
