#pragma once

#include <towpath/transports/rdma/device.hpp>

namespace towpath::rdma {

/// Why RDMA cannot be used here, if so. Every client asks, so this stops at the first good card.
status check_for_cards();

/// Opens the cards that `settings` names. If it names none, they are the fastest of the machine,
/// and of those the nearest to `target`, or without one to this thread's processors.
result<card_list> open_cards(const rdma_settings& settings, const gpu::device* target = nullptr);

/// A connection between one of our cards and one of a peer's, by their places in the two lists.
struct card_pair {
  std::size_t local = 0;
  std::size_t remote = 0;

  bool operator==(const card_pair&) const = default;
};

/// Gives each of our cards a partner, in its own subnet if there is one. A lone card gets two, so
/// that it outlives one. `spread` picks among partners that are equally good, so that many clients
/// do not all take a node's first card. Neither list is empty.
std::vector<card_pair> pair_cards(std::span<const gid> local, std::span<const gid> remote,
                                  std::size_t spread);

} // namespace towpath::rdma
