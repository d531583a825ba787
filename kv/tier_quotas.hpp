#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace towpath {

/// The most bytes that each tenant may have in one tier of a node. Zero means no limit.
struct tier_quotas {
  /// For the tenants that are not named.
  std::uint64_t each = 0;
  /// By salt. Requests with none are the tenant "".
  std::map<std::string, std::uint64_t> tenants{};

  std::uint64_t of(const std::string& tenant) const {
    const auto named = tenants.find(tenant);
    return named != tenants.end() ? named->second : each;
  }
};

} // namespace towpath
