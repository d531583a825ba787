#include <towpath/transports/rdma/topology.hpp>

#include <algorithm>
#include <fstream>

#include <sched.h>

namespace towpath::rdma {
namespace {

namespace fs = std::filesystem;

constexpr int same_numa_node = across_numa_nodes / 2;

/// A card's folder is ROOT/class/infiniband/NAME.
fs::path sysfs_of(const device& card) {
  return card.folder.parent_path().parent_path().parent_path();
}

/// -1 if it is unknown, as in most virtual machines.
int numa_node_of(const fs::path& pci_device) {
  int node = -1;
  std::ifstream{pci_device / "numa_node"} >> node;
  return node;
}

/// The folders of a device's host bridge, of each bridge below that, and its own.
fs::path way_to(const fs::path& pci_device, const fs::path& sysfs) {
  std::error_code unknown;
  const auto way = fs::canonical(pci_device, unknown);
  return unknown ? way : way.lexically_relative(fs::canonical(sysfs / "devices", unknown));
}

int distance_between(const device& card, const std::string& bus_id) {
  const auto sysfs = sysfs_of(card);
  const auto ours = card.folder / "device";
  const auto theirs = sysfs / "bus/pci/devices" / bus_id;
  const auto our_way = way_to(ours, sysfs);
  const auto their_way = way_to(theirs, sysfs);
  const auto shared = std::distance(our_way.begin(), std::ranges::mismatch(our_way, their_way).in1);
  const auto our_node = numa_node_of(ours);
  const auto their_node = numa_node_of(theirs);
  return our_node >= 0 && their_node >= 0 && our_node != their_node
             ? across_numa_nodes
             : same_numa_node - static_cast<int>(shared);
}

bool may_run_near(const device& card) {
  const auto node = numa_node_of(card.folder / "device");
  cpu_set_t allowed;
  if (node < 0 || ::sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return true;
  const auto folder = sysfs_of(card) / fmt::format("devices/system/node/node{}", node);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
    if (std::error_code absent;
        CPU_ISSET(cpu, &allowed) && fs::exists(folder / fmt::format("cpu{}", cpu), absent))
      return true;
  return false;
}

} // namespace

std::vector<int> distances_to(const card_list& cards, const gpu::device& target) {
  const auto bus_id = target.bus_id();
  std::vector<int> distances;
  distances.reserve(cards.size());
  for (const auto& card : cards)
    distances.push_back(distance_between(*card, bus_id));
  return distances;
}

std::vector<int> distances_to_this_thread(const card_list& cards) {
  std::vector<int> distances;
  distances.reserve(cards.size());
  for (const auto& card : cards)
    distances.push_back(may_run_near(*card) ? 0 : across_numa_nodes);
  return distances;
}

} // namespace towpath::rdma
