#pragma once

#include <towpath/core/gpu/machine.hpp>

// The checksum of a whole chunk of 1 KiB, as `copy_loops::checksum` has it. xxHash has no code for
// a GPU. At this size XXH3 only adds to its accumulators, so lanes can take a part each.
namespace towpath::gpu {

/// XXH3's secret, as the words that it is read in.
struct hash_keys {
  /// One for each 16 bytes of a chunk.
  two_words stripes[64];
  std::uint64_t merge[8];
  std::uint64_t seeded;
};

struct hash_sums {
  std::uint64_t words[8];

  /// Takes in the 16 bytes at position `index` of a chunk.
  TOWPATH_KERNEL void add(std::uint32_t index, two_words data, two_words key) {
    const auto product = [](std::uint64_t keyed) { return (keyed & 0xffffffffU) * (keyed >> 32U); };
    // A loop with fixed indices keeps the words in registers.
    TOWPATH_UNROLL
    for (std::uint64_t pair = 0; pair < 4; ++pair)
      if (pair == index % 4) {
        words[2 * pair] += data.second + product(data.first ^ key.first);
        words[2 * pair + 1] += data.first + product(data.second ^ key.second);
      }
  }

  TOWPATH_KERNEL std::uint64_t digest(const hash_keys& keys) const {
    constexpr std::uint64_t initial[8] = {
        0xC2B2AE3D,         0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
        0x85EBCA77C2B2AE63, 0x85EBCA77,         0x27D4EB2F165667C5, 0x9E3779B1};
    __extension__ using wide = unsigned __int128;
    std::uint64_t hash = 1024 * initial[1];
    TOWPATH_UNROLL
    for (int at = 0; at < 8; at += 2) {
      const auto product = wide{(initial[at] + words[at]) ^ keys.merge[at]} *
                           ((initial[at + 1] + words[at + 1]) ^ keys.merge[at + 1]);
      hash += static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64U);
    }
    hash = (hash ^ hash >> 37U) * 0x165667919E3779F9;
    return hash ^ hash >> 32U;
  }

  /// XXH3 of the digest's eight bytes, with the chunk's position as the seed.
  TOWPATH_KERNEL std::uint64_t checksum(const hash_keys& keys, std::uint64_t position) const {
    constexpr std::uint64_t mixer = 0x9FB21C651E98DF25;
    const auto rotated = [](std::uint64_t word, unsigned by) {
      return word << by | word >> (64 - by);
    };
    auto seed = position;
    for (unsigned bit = 0; bit < 32; bit += 8)
      seed ^= (position >> bit & 0xffU) << (56 - bit);
    auto hash = rotated(digest(keys), 32) ^ (keys.seeded - seed);
    hash = (hash ^ rotated(hash, 49) ^ rotated(hash, 24)) * mixer;
    hash = (hash ^ ((hash >> 35U) + 8)) * mixer;
    return hash ^ hash >> 28U;
  }
};

} // namespace towpath::gpu
