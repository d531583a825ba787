#pragma once

#include <towpath/node/node_config.hpp>

namespace towpath {

/// All of a node's tiers below memory, checked, and in the order in which loads try them.
result<std::vector<tier_settings>> tiers_of(const node_config& config);

/// Where the node may keep small files across restarts: the folders of all tiers that have any.
result<std::vector<std::string>> state_folders_of(const node_config& config);

} // namespace towpath
