#include <towpath/core/os/resources.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#include <fstream>
#include <vector>

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace towpath {
namespace {

/// The folders of this process's version 2 cgroup and of those above it.
std::vector<std::string> cgroup_folders() {
  std::vector<std::string> folders;
  std::ifstream file{"/proc/self/cgroup"};
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with("0::/"))
      continue;
    for (auto path = line.substr(3); !path.empty(); path.resize(path.rfind('/')))
      folders.push_back("/sys/fs/cgroup" + path);
  }
  folders.emplace_back("/sys/fs/cgroup");
  return folders;
}

std::uint64_t count_cores() {
  cpu_set_t allowed;
  std::uint64_t cores =
      ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
  for (const auto& folder : cgroup_folders()) {
    std::ifstream file{folder + "/cpu.max"};
    std::uint64_t quota = 0;
    std::uint64_t period = 0;
    if (file >> quota >> period && period != 0)
      cores = std::min(cores, divide_up(quota, period));
  }
  const auto quota = number_in("/sys/fs/cgroup/cpu/cpu.cfs_quota_us");
  const auto period = number_in("/sys/fs/cgroup/cpu/cpu.cfs_period_us");
  if (quota && period.value_or(0) != 0)
    cores = std::min(cores, divide_up(*quota, *period));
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

std::uint64_t available_memory() {
  auto available = number_in("/proc/meminfo", "MemAvailable:").value_or(UINT64_MAX / kib) * kib;
  const auto apply = [&available](const std::string& folder, const char* limit_file,
                                  const char* usage_file) {
    const auto limit = number_in(folder + limit_file);
    if (!limit)
      return;
    const auto stat = folder + "/memory.stat";
    const auto reclaimable =
        number_in(stat, "inactive_file").value_or(0) + number_in(stat, "active_file").value_or(0);
    const auto used =
        std::max(number_in(folder + usage_file).value_or(0), reclaimable) - reclaimable;
    available = std::min(available, *limit - std::min(*limit, used));
  };
  for (const auto& folder : cgroup_folders())
    apply(folder, "/memory.max", "/memory.current");
  apply("/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes");
  return available;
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
  if (const auto available = available_memory(); bytes > available)
    return fail(errc::out_of_memory, "{} needs {} of memory, but only {} is available", purpose,
                format_size(bytes), format_size(available));
  return {};
}

} // namespace towpath
