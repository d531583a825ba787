#pragma once

#include <string>
#include <vector>

namespace towpath {

/// The folders in which `controller`, such as "memory", may limit this process: those of its own
/// cgroups and of all above them, in version 1 and in version 2.
std::vector<std::string> cgroup_folders(const std::string& controller);

} // namespace towpath
