#include <towpath/kv/tiers/inventory_fit.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

/// What is left of a tier and of its tenants' quotas.
class budget {
public:
  budget(const inventory& found, const medium_traits& traits, std::uint64_t room,
         const tier_quotas& quotas)
      : room_(room) {
    for (const auto& space : found.spaces) {
      const auto quota = quotas.of(space.tenant);
      auto& left = tenants_.try_emplace(space.tenant, quota != 0 ? quota : room).first->second;
      spaces_.emplace_back(traits.footprint(space), &left);
    }
  }

  /// False if the block does not fit.
  bool take(const stored_block& block) {
    const auto [bytes, left] = spaces_[block.space];
    if (bytes > std::min(room_, *left))
      return false;
    room_ -= bytes;
    *left -= bytes;
    return true;
  }

private:
  std::uint64_t room_;
  std::map<std::string, std::uint64_t> tenants_;
  std::vector<std::pair<std::uint64_t, std::uint64_t*>> spaces_;
};

} // namespace

std::vector<bool> newest_that_fit(const inventory& found, const medium_traits& traits,
                                  std::uint64_t room, const tier_quotas& quotas) {
  const auto& blocks = found.blocks;
  budget trial{found, traits, room, quotas};
  const bool all_fit =
      std::ranges::all_of(blocks, [&trial](const stored_block& each) { return trial.take(each); });
  std::vector<bool> kept(blocks.size(), all_fit);
  if (all_fit)
    return kept;
  budget left{found, traits, room, quotas};
  std::map<block_key, std::size_t> positions;
  for (std::size_t at = 0; at < blocks.size(); ++at)
    positions[blocks[at].key] = at;
  std::vector<bool> seen(blocks.size());
  for (auto last = blocks.size(); last-- > 0;) {
    std::vector<std::size_t> chain;
    auto next = positions.find(blocks[last].key);
    for (; next != positions.end() && !seen[next->second];
         next = positions.find(blocks[next->second].parent)) {
      seen[next->second] = true;
      chain.push_back(next->second);
    }
    if (next != positions.end() && !kept[next->second])
      continue;
    for (auto at = chain.rbegin(); at != chain.rend() && left.take(blocks[*at]); ++at)
      kept[*at] = true;
  }
  return kept;
}

} // namespace towpath::kv
