#include <towpath/kv/leader/tenant_table.hpp>

#include <algorithm>

namespace towpath::kv {

tenant_account* tenant_table::enter(const std::string& tenant) {
  const auto quota = quotas_.of(tenant);
  if (quota == 0)
    return nullptr;
  auto& account = accounts_[tenant];
  account.quota = quota;
  ++account.namespaces;
  return &account;
}

void tenant_table::leave(const std::string& tenant) {
  if (const auto found = accounts_.find(tenant);
      found != accounts_.end() && --found->second.namespaces == 0)
    accounts_.erase(found);
}

std::uint64_t tenant_table::allowance(const std::string& tenant) const {
  const auto quota = quotas_.of(tenant);
  return quota == 0 ? UINT64_MAX : quota - std::min(quota, used_bytes(tenant));
}

std::uint64_t tenant_table::used_bytes(const std::string& tenant) const {
  const auto found = accounts_.find(tenant);
  return found == accounts_.end() ? 0 : found->second.used_bytes;
}

void tenant_table::set_evictable(tenant_account& owner, block_id block, bool evictable) {
  auto& blocks = owner.evictable;
  if (evictable) {
    positions_.ensure(block + std::size_t{1});
    positions_[block] = static_cast<std::uint32_t>(blocks.size());
    blocks.push_back(block);
    return;
  }
  const auto moved = blocks[positions_[block]] = blocks.back();
  positions_[moved] = positions_[block];
  blocks.pop_back();
}

std::optional<block_id> tenant_table::victim(const std::string& tenant,
                                             const eviction_policy& policy) {
  constexpr std::size_t candidates = 64;
  const auto found = accounts_.find(tenant);
  if (found == accounts_.end() || found->second.evictable.empty())
    return std::nullopt;
  const auto& blocks = found->second.evictable;
  // The last is often the parent of the last victim, and so the best guess for the next.
  std::pair worst{policy.rank(blocks.back()), blocks.back()};
  for (std::size_t drawn = 0; drawn < std::min(blocks.size(), candidates); ++drawn) {
    const auto other = blocks[blocks.size() <= candidates ? drawn : random_() % blocks.size()];
    worst = std::min(worst, {policy.rank(other), other});
  }
  return worst.second;
}

std::vector<quota_stats> tenant_table::fullest(std::size_t count) const {
  std::vector<std::pair<double, const std::string*>> shares;
  shares.reserve(accounts_.size());
  for (const auto& [tenant, account] : accounts_)
    shares.emplace_back(
        static_cast<double>(account.used_bytes) / static_cast<double>(account.quota), &tenant);
  std::ranges::stable_sort(shares, std::greater{}, [](const auto& each) { return each.first; });
  shares.resize(std::min(count, shares.size()));
  std::vector<quota_stats> rows;
  for (const auto& [share, tenant] : shares) {
    const auto& account = accounts_.at(*tenant);
    rows.push_back({{}, *tenant, account.used_bytes, account.quota});
  }
  return rows;
}

} // namespace towpath::kv
