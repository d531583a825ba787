#pragma once

#include <towpath/node/node_config.hpp>

// The settings `disk*` and `s3*` are short forms of entries in `tiers`. This file alone knows that.
namespace towpath {

/// All of a node's tiers below memory, checked, and in the order in which loads try them.
result<std::vector<tier_settings>> tiers_of(const node_config& config);

/// Where the node may keep small files across restarts. Empty if nowhere.
std::string state_folder_of(const node_config& config);

} // namespace towpath
