#include <towpath/node/slow_tiers.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/node/config/tier_list.hpp>

#include <algorithm>

namespace towpath {
namespace {

// A tier that takes longer to list is listed in the background, while the node serves.
constexpr auto longest_first_listing = std::chrono::seconds{5};

/// Whether waiting would not help, so that someone has to change the settings.
bool is_refusal(errc code) {
  return code == errc::invalid_argument || code == errc::unauthenticated || code == errc::protocol;
}

result<opened_tier> open_tier(const tier_settings& tier, const medium_opener& open) {
  TOWPATH_TRY(store, open(tier));
  const auto start = steady_clock::now();
  auto found = store->list(start + longest_first_listing);
  if (found)
    log(log_level::info, "found {} blocks in the {} tier in {}", found->blocks.size(), tier.name,
        format_duration(steady_clock::now() - start));
  else if (is_refusal(found.error().code))
    return found.error();
  const auto capacity = store->capacity();
  if (capacity < tier.size / 2)
    note_warning("tier_short_of_space", tier.name,
                 fmt::format("the {} tier has only {} of its {}, since its file system is full",
                             tier.name, format_size(capacity), format_size(tier.size)));
  return opened_tier{
      store, {store->traits(), tier.size, capacity, std::move(found), tier.wait, tier.only_reused}};
}

} // namespace

result<std::vector<opened_tier>> open_slow_tiers(const node_config& config,
                                                 const medium_opener& open) {
  TOWPATH_TRY(wanted, tiers_of(config));
  std::vector<opened_tier> tiers;
  // The slowest first, so that a mistake in a remote tier's settings leaves the local ones
  // untouched.
  for (auto each = wanted.rbegin(); each != wanted.rend(); ++each) {
    auto tier = open_tier(*each, open);
    if (!tier)
      return about("the " + each->name + " tier", tier.error());
    const auto& name = tier->config.traits.name;
    if (std::ranges::any_of(tiers,
                            [&](const auto& other) { return other.config.traits.name == name; }))
      return fail(errc::invalid_argument, "two tiers call themselves {}; leave one out", name);
    if (const auto limits = config.quotas.find(each->name); limits != config.quotas.end())
      tier->config.quotas = limits->second;
    tiers.insert(tiers.begin(), std::move(*tier));
  }
  return tiers;
}

} // namespace towpath
