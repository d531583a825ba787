#include <towpath/node/config/tier_list.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/setting_values.hpp>
#include <towpath/kv/tiers/tier_registry.hpp>
#include <towpath/node/builtin_backends.hpp>

#include <algorithm>

namespace towpath {
namespace {

// Each tier has an index, threads and a copy of every block.
constexpr std::size_t max_tiers = 16;

} // namespace

result<std::vector<tier_settings>> tiers_of(const node_config& config) {
  auto tiers = config.tiers;
  status expanded;
  for_each_short_form([&](auto member, const auto& form) {
    if (expanded)
      expanded = form.expand(config.*member, tiers);
  });
  TOWPATH_CHECK(expanded);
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

result<std::vector<std::string>> state_folders_of(const node_config& config) {
  TOWPATH_TRY(tiers, tiers_of(config));
  std::vector<std::string> folders;
  for (auto tier : tiers) {
    // A tier with a list of paths has a folder in each, since any of them may be left out one day.
    const auto paths = list_in(tier.settings, "path");
    for (std::size_t at = 0; at < std::max<std::size_t>(paths.size(), 1); ++at) {
      if (at != 0)
        tier.settings["path"] = paths[at];
      TOWPATH_TRY(folder, kv::state_folder_of(tier));
      if (!folder.empty() && std::ranges::count(folders, folder) == 0)
        folders.push_back(std::move(folder));
    }
  }
  return folders;
}

} // namespace towpath
