#pragma once

#include <towpath/core/gpu/machine.hpp>

// The checksum of a whole chunk of 1 KiB, as `copy_loops::checksum` has it. xxHash has no code for
// a GPU. At this size XXH3 only adds to its accumulators, so lanes can take a part each.
namespace towpath::gpu {

/// XXH3's secret, as the words that it is read in, and the first values of its accumulators.
struct hash_keys {
  /// One for each 16 bytes of a chunk.
  two_words stripes[64];
  two_words merge[4];
  two_words initial[4];
  std::uint64_t seeded;
};

/// Two of the eight accumulators. Pair `p` takes in the 16 bytes at each index `4 * n + p`, so a
/// lane that strides by a multiple of 64 bytes needs one pair only, which stays in registers.
struct hash_pair {
  std::uint64_t first;
  std::uint64_t second;

  TOWPATH_KERNEL void add(two_words data, two_words key) {
    const auto product = [](std::uint64_t keyed) { return (keyed & 0xffffffffU) * (keyed >> 32U); };
    first += data.second + product(data.first ^ key.first);
    second += data.first + product(data.second ^ key.second);
  }

  /// What a pair adds to the digest, once it has taken in all of its bytes.
  TOWPATH_KERNEL std::uint64_t fold(const hash_keys& keys, std::uint32_t pair) const {
    __extension__ using wide = unsigned __int128;
    const auto product = wide{(keys.initial[pair].first + first) ^ keys.merge[pair].first} *
                         ((keys.initial[pair].second + second) ^ keys.merge[pair].second);
    return static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64U);
  }

  /// A chunk's XXH3, from the sum of its four folds.
  TOWPATH_KERNEL static std::uint64_t digest(const hash_keys& keys, std::uint64_t folds) {
    auto hash = 1024 * keys.initial[0].second + folds;
    hash = (hash ^ hash >> 37U) * 0x165667919E3779F9;
    return hash ^ hash >> 32U;
  }

  /// XXH3 of the digest's eight bytes, with the chunk's position as the seed.
  TOWPATH_KERNEL static std::uint64_t checksum(const hash_keys& keys, std::uint64_t folds,
                                               std::uint64_t position) {
    constexpr std::uint64_t mixer = 0x9FB21C651E98DF25;
    const auto rotated = [](std::uint64_t word, unsigned by) {
      return word << by | word >> (64 - by);
    };
    auto seed = position;
    for (unsigned bit = 0; bit < 32; bit += 8)
      seed ^= (position >> bit & 0xffU) << (56 - bit);
    auto hash = rotated(digest(keys, folds), 32) ^ (keys.seeded - seed);
    hash = (hash ^ rotated(hash, 49) ^ rotated(hash, 24)) * mixer;
    hash = (hash ^ ((hash >> 35U) + 8)) * mixer;
    return hash ^ hash >> 28U;
  }
};

} // namespace towpath::gpu
