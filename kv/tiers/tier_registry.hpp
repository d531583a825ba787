#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/kv/medium.hpp>

namespace towpath::kv {

/// What `register_tier` adds to the registry. `probe` says why this machine cannot have the tier.
backend tier_backend(tier_type type, std::function<std::optional<std::string>()> probe = {});

/// Checks all that needs no I/O: that the tier is registered, and takes these settings.
status check_tier(const tier_settings& tier);

/// Empty if the tier offers none.
result<std::string> state_folder_of(const tier_settings& tier);

result<std::shared_ptr<medium>> open_medium(const tier_settings& tier);

} // namespace towpath::kv
