#include <towpath/core/os/resources.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/cgroups.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <fstream>

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace towpath {
namespace {

std::uint64_t count_cores() {
  cpu_set_t allowed;
  std::uint64_t cores =
      ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
  for (const auto& folder : cgroup_folders("cpu")) {
    std::uint64_t quota = 0;
    std::uint64_t period = 0;
    if (std::ifstream file{folder + "/cpu.max"}; !(file >> quota >> period)) {
      quota = number_in(folder + "/cpu.cfs_quota_us").value_or(0);
      period = number_in(folder + "/cpu.cfs_period_us").value_or(0);
    }
    if (quota != 0 && period != 0)
      cores = std::min(cores, divide_up(quota, period));
  }
  return std::max<std::uint64_t>(cores, 1);
}

/// A bit for each, or none on a machine that has only one.
std::uint64_t find_our_nodes() {
  const auto exists = [](const std::string& path) { return ::access(path.c_str(), F_OK) == 0; };
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return 0;
  std::uint64_t ours = 0;
  int nodes = 0;
  for (unsigned node = 0; node < 64; ++node) {
    const auto folder = fmt::format("/sys/devices/system/node/node{}", node);
    if (!exists(folder))
      continue;
    ++nodes;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
      if (CPU_ISSET(cpu, &allowed) && exists(fmt::format("{}/cpu{}", folder, cpu)))
        ours |= std::uint64_t{1} << node;
  }
  return nodes > 1 ? ours : 0;
}

/// What one cgroup of either version leaves. Its page cache counts as free, since the kernel drops
/// that first.
std::uint64_t room_in(const std::string& folder) {
  const auto stat = folder + "/memory.stat";
  // Past memory.high a process is all but stopped. The hierarchical limit is version 1's, and also
  // covers the parents that a container does not see.
  const auto limit = std::min({number_in(folder + "/memory.max").value_or(UINT64_MAX),
                               number_in(folder + "/memory.high").value_or(UINT64_MAX),
                               number_in(folder + "/memory.limit_in_bytes").value_or(UINT64_MAX),
                               number_in(stat, "hierarchical_memory_limit").value_or(UINT64_MAX)});
  const auto used = number_in(folder + "/memory.current")
                        .value_or(number_in(folder + "/memory.usage_in_bytes").value_or(0));
  // Version 1 counts its children only in the totals.
  std::uint64_t cached = 0;
  for (const std::string label : {"inactive_file", "active_file"})
    cached += number_in(stat, "total_" + label).value_or(number_in(stat, label).value_or(0));
  return limit - std::min(limit, used - std::min(used, cached));
}

} // namespace

std::optional<std::uint64_t> number_in(const std::string& path, std::string_view label) {
  std::ifstream file{path};
  for (std::string word; !label.empty() && file >> word && word != label;) {
  }
  std::int64_t number = 0;
  return file >> number && number >= 0 ? std::optional<std::uint64_t>{number} : std::nullopt;
}

unsigned usable_cores() {
  static const auto cores = static_cast<unsigned>(count_cores());
  return cores;
}

void spread_over_our_nodes(void* memory, std::size_t bytes) {
  // Best effort: containers often forbid the call. The kernel wants one more than the mask's bits.
  if (static const auto nodes = find_our_nodes(); nodes != 0)
    ::syscall(SYS_mbind, memory, bytes, MPOL_INTERLEAVE, &nodes, 65, 0);
}

status check_memory(std::uint64_t bytes, std::string_view purpose) {
  auto available = number_in("/proc/meminfo", "MemAvailable:").value_or(UINT64_MAX / kib) * kib;
  std::string where;
  for (const auto& folder : cgroup_folders("memory"))
    if (const auto room = room_in(folder); room < available) {
      available = room;
      where = " under the limit of the cgroup " + folder;
    }
  if (bytes > available)
    return fail(errc::out_of_memory, "{} needs {} of memory, but only {} is available{}", purpose,
                format_size(bytes), format_size(available), where);
  return {};
}

} // namespace towpath
