// The tier of folder_tier.hpp as a plugin for the stock program:
//
//   towpath serve --plugin libown_tier_plugin.so --tier folder.size=1GiB --tier folder.path=blocks

#include "folder_tier.hpp"

#include <towpath/core/plugin.hpp>

const towpath::plugin towpath_plugin{register_folder_tier};
