#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/kv/storage_settings.hpp>
#include <towpath/kv/tiers/medium.hpp>

namespace towpath::kv {

/// Each medium takes its own part.
struct medium_settings {
  disk_settings disk;
  s3_settings s3;
};

/// What a backend of the kind "tier" holds, if it lies below memory.
using medium_factory = std::function<result<std::shared_ptr<medium>>(const medium_settings&)>;

/// Describes such a tier to the registry. A GPU's blocks can always pass through memory.
inline backend slow_tier_backend(std::string name, int priority, medium_factory open,
                                 std::function<std::optional<std::string>()> probe = {}) {
  auto needs = backend_constraints::on_devices({device_kind::cpu, device_kind::cuda});
  needs.probe = std::move(probe);
  return {.kind = "tier",
          .name = std::move(name),
          .priority = priority,
          .operations = {{"store", needs}, {"load", needs}},
          .implementation = std::move(open)};
}

} // namespace towpath::kv
