#include <towpath/node/slow_tiers.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>

namespace towpath {
namespace {

// A bucket that takes longer to list is listed in the background, while the node serves.
constexpr auto longest_first_listing = std::chrono::seconds{5};

result<opened_tier> open_tier(const std::string& name, std::uint64_t size,
                              const node_config& config, const medium_opener& open) {
  TOWPATH_TRY(store, open(name, {config.disk, config.s3}));
  const auto start = steady_clock::now();
  auto found = store->list(start + longest_first_listing);
  if (found)
    log(log_level::info, "found {} blocks in the {} tier in {}", found->blocks.size(), name,
        format_duration(steady_clock::now() - start));
  else if (const auto code = found.error().code;
           code != errc::unreachable && code != errc::timeout && code != errc::io)
    return found.error();
  const auto capacity = store->capacity();
  if (capacity < size / 2)
    log(log_level::warning, "the {} tier has only {} of its {}, since its file system is full",
        name, format_size(capacity), format_size(size));
  return opened_tier{store, {store->traits(), size, capacity, std::move(found)}};
}

} // namespace

result<std::shared_ptr<kv::medium>> open_from_registry(const std::string& name,
                                                       const kv::medium_settings& settings) {
  TOWPATH_TRY(open, backend_registry::global().implementation<kv::medium_factory>(
                        {"tier", "store"}, backend_choice{}.with("tier", name)));
  return open(settings);
}

result<std::vector<opened_tier>> open_slow_tiers(const node_config& config,
                                                 const medium_opener& open) {
  std::vector<opened_tier> tiers;
  // The slowest first, so that a mistake in its settings leaves the disk as it was.
  if (!config.s3.url.empty()) {
    auto tier = open_tier("s3", config.s3.size, config, open);
    if (!tier)
      return about("the s3 tier", tier.error());
    tiers.push_back(std::move(*tier));
  }
  if (!config.disk.directories.empty()) {
    TOWPATH_TRY(tier, open_tier("disk", config.disk.size, config, open));
    tier.config.patience = config.disk.wait;
    tier.config.only_reused = config.disk.only_reused;
    tiers.insert(tiers.begin(), std::move(tier));
  }
  return tiers;
}

} // namespace towpath
