#include <towpath/kv/tiers/tier_registry.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/tiers/checked_medium.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

constexpr std::uint64_t min_size = 4 * kib;

/// A name is a key of the settings and a label of the metrics, so it needs no quotes in either.
status check_name(const std::string& name) {
  if (name.empty() ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos)
    return fail(errc::invalid_argument,
                "a tier's name has only lower-case letters, digits and underscores, unlike {}",
                quote(name));
  if (name == "memory")
    return fail(errc::invalid_argument,
                "every node has the tier \"memory\"; the setting memory is its size");
  return {};
}

result<tier_type> type_named(const std::string& name) {
  TOWPATH_CHECK(check_name(name));
  auto type = backend_registry::global().implementation<tier_type>(
      {"tier", "store"}, backend_choice{}.with("tier", name));
  if (!type && type.error().code == errc::not_found)
    return fail(errc::not_found, "{}; the setting plugin or `register_tier` adds others",
                type.error().message);
  return type;
}

status check_settings(const tier_type& type, const tier_settings& tier) {
  for (const auto& [key, value] : tier.settings)
    if (std::ranges::count(type.keys, key) == 0 &&
        std::ranges::count(type.keys, key.substr(0, key.find('.'))) == 0)
      return fail(errc::invalid_argument, "it has no setting {}; it takes size, wait, filter{}{}",
                  quote(key), type.keys.empty() ? "" : ", ", join(type.keys));
  if (tier.size < min_size)
    return fail(errc::invalid_argument, "it needs a size of at least {}, like 100GiB, not {}",
                format_size(min_size), format_size(tier.size));
  if (tier.wait < duration::zero() || tier.wait > std::chrono::hours{24})
    return fail(errc::invalid_argument, "its wait must be from 0 to 24h");
  return type.check ? guarded([&] { return type.check(tier); }) : status{};
}

} // namespace

backend tier_backend(tier_type type, std::function<std::optional<std::string>()> probe) {
  // A GPU's blocks can always pass through memory.
  auto needs = backend_constraints::on_devices({device_kind::cpu, device_kind::cuda});
  needs.probe = std::move(probe);
  backend made{.kind = "tier",
               .name = type.name,
               .priority = type.priority,
               .operations = {{"store", needs}, {"load", needs}}};
  made.implementation = std::move(type);
  return made;
}

status check_tier(const tier_settings& tier) {
  TOWPATH_TRY(type, type_named(tier.name));
  const auto checked = check_settings(type, tier);
  return checked ? checked : about("the " + tier.name + " tier", checked.error());
}

result<std::string> state_folder_of(const tier_settings& tier) {
  TOWPATH_TRY(type, type_named(tier.name));
  return guarded(
      [&]() -> result<std::string> { return type.state_folder ? type.state_folder(tier) : ""; });
}

result<std::shared_ptr<medium>> open_medium(const tier_settings& tier) {
  TOWPATH_TRY(type, type_named(tier.name));
  TOWPATH_TRY(store, guarded([&] { return type.open(tier); }));
  return make_checked(std::move(store), tier);
}

} // namespace towpath::kv

towpath::status towpath::register_tier(tier_type type) {
  TOWPATH_CHECK(kv::check_name(type.name));
  if (!type.open)
    return fail(errc::invalid_argument, "the tier {} needs a function to open it",
                quote(type.name));
  return backend_registry::global().add(kv::tier_backend(std::move(type)));
}
