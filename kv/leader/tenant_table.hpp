#pragma once

#include <towpath/core/flat_table.hpp>
#include <towpath/kv/leader/policy/eviction_policy.hpp>
#include <towpath/kv/tier_quotas.hpp>
#include <towpath/messages/cache_stats.hpp>

#include <random>

namespace towpath::kv {

/// What one tenant that has a quota takes of a tier.
struct tenant_account {
  std::uint64_t quota = 0;
  std::uint64_t used_bytes = 0;
  std::size_t namespaces = 0;
  std::vector<block_id> evictable;
};

/// The accounts of a tier's tenants. A tenant with no quota has none, and costs nothing here.
class tenant_table {
public:
  explicit tenant_table(tier_quotas quotas) : quotas_(std::move(quotas)) {}

  const tier_quotas& quotas() const { return quotas_; }

  /// For each of a tenant's namespaces. Null if the tenant has no quota.
  tenant_account* enter(const std::string& tenant);
  void leave(const std::string& tenant);

  /// How many more bytes the tenant may take.
  std::uint64_t allowance(const std::string& tenant) const;

  /// Zero for a tenant with no quota.
  std::uint64_t used_bytes(const std::string& tenant) const;

  void set_evictable(tenant_account& owner, block_id block, bool evictable);

  /// Of a sample of the tenant's evictable blocks, the one that the policy values least.
  std::optional<block_id> victim(const std::string& tenant, const eviction_policy& policy);

  /// The `count` that have used the largest share of their quota.
  std::vector<quota_stats> fullest(std::size_t count) const;

private:
  tier_quotas quotas_;
  std::map<std::string, tenant_account> accounts_;
  /// Where each evictable block is in its tenant's list.
  flat_table<std::uint32_t> positions_;
  std::minstd_rand random_;
};

} // namespace towpath::kv
