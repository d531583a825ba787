#pragma once

#include <towpath/kv/medium.hpp>
#include <towpath/kv/tier_quotas.hpp>

namespace towpath::kv {

/// Which blocks to keep of more than fit `room` or their tenants' quotas: the newest, each with its
/// ancestors. Those are older, but no load finds a block without them. Nodes that share a tier thus
/// choose the same ones.
std::vector<bool> newest_that_fit(const inventory& found, const medium_traits& traits,
                                  std::uint64_t room, const tier_quotas& quotas);

} // namespace towpath::kv
