#pragma once

#include <towpath/transports/rdma/device.hpp>

#include <bitset>

namespace towpath::rdma {

/// Some of a transport's cards, by their places in its list.
using card_set = std::bitset<max_cards>;

inline constexpr card_set all_cards{~0ULL};

/// What a peer needs to reach a region through each of our cards.
using key_list = std::vector<std::int64_t>;

/// In a `key_list`, for a card that does not have the region.
inline constexpr std::int64_t no_key = -1;

/// Without this, a card's writes to memory wait for each other, which can halve their speed. It is
/// safe for bytes, since a completion or a read is never overtaken, and we use nothing before one.
inline constexpr unsigned relaxed_ordering = IBV_ACCESS_RELAXED_ORDERING;

/// Memory that is registered with several cards.
struct region {
  /// Fails only if none of the `wanted` cards takes it. `holder` is the GPU that has the memory, if
  /// one does.
  static result<std::shared_ptr<region>> create(const card_list& cards, std::span<std::byte> memory,
                                                unsigned access, gpu::device* holder = nullptr,
                                                card_set wanted = all_cards);

  key_list remote_keys() const;

  std::span<std::byte> memory;
  /// By card, and null where it is not registered.
  std::vector<registration> registrations;
  /// By card. Bytes go through the nearest cards that work.
  std::vector<int> distances;
};

} // namespace towpath::rdma
