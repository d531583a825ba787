#pragma once

#include <towpath/kv/leader/slow_tier.hpp>
#include <towpath/kv/tiers/tier_registry.hpp>
#include <towpath/node/node_config.hpp>

namespace towpath {

struct opened_tier {
  std::shared_ptr<medium> store;
  kv::slow_tier_config config;
};

using medium_opener = std::function<result<std::shared_ptr<medium>>(const tier_settings&)>;

/// Opens and lists the tiers below memory, the fastest first. One that cannot be reached now is
/// listed later; one that refuses us is an error.
result<std::vector<opened_tier>> open_slow_tiers(const node_config& config,
                                                 const medium_opener& open);

} // namespace towpath
