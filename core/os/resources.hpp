#pragma once

#include <towpath/core/result.hpp>

#include <cstdint>
#include <string_view>

namespace towpath {

/// The number at the start of one of the kernel's files, or the one that follows the word `label`.
std::optional<std::uint64_t> number_in(const std::string& path, std::string_view label = {});

/// The cores that this process may use, given its affinity and its cgroups' quotas.
unsigned usable_cores();

/// Has untouched memory come evenly from the NUMA nodes whose cores this process may use.
void spread_over_our_nodes(void* memory, std::size_t bytes);

/// Refuses `bytes` for `purpose` when the machine or a cgroup has less than that free. The kernel
/// would grant it, and kill a process later.
status check_memory(std::uint64_t bytes, std::string_view purpose);

} // namespace towpath
