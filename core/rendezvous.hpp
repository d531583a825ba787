#pragma once

#include <cstdint>

namespace towpath {

/// An item belongs to the node with the highest score for it, so a node that comes or goes moves
/// only its own share. All nodes must compute the same, so this is part of the peer protocol.
constexpr std::uint64_t rendezvous_score(std::uint64_t node, std::uint64_t item) {
  auto bits = node ^ item * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30U) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27U) * 0x94d049bb133111eb;
  return bits ^ bits >> 31U;
}

} // namespace towpath
