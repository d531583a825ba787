#pragma once

#include <towpath/transports/rdma/device.hpp>

// Which cards are near a GPU or a processor, as sysfs tells it.
namespace towpath::rdma {

/// The distance of a card that is on another NUMA node. All others are smaller.
inline constexpr int across_numa_nodes = 100;

/// For each card, how far it is from a GPU: the more PCI bridges they share, the nearer.
std::vector<int> distances_to(const card_list& cards, const gpu::device& target);

/// For each card, zero if this thread may run on its NUMA node, or if that is unknown.
std::vector<int> distances_to_this_thread(const card_list& cards);

} // namespace towpath::rdma
