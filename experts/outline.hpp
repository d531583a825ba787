#pragma once

#include <cstdint>

// A model's fingerprint covers a few values of every expert. A host that has only some of the
// model's files cannot know it, and announces an outline in its place. That covers the sizes and
// the activation alone, and has 32 bits.
namespace towpath::detail::experts {

constexpr std::uint64_t outline_of(std::uint64_t digest) {
  return digest & UINT32_MAX;
}

constexpr bool is_outline(std::uint64_t fingerprint) {
  return fingerprint == outline_of(fingerprint);
}

/// An outline says nothing against a whole fingerprint.
constexpr bool may_be_one_model(std::uint64_t left, std::uint64_t right) {
  return left == right || is_outline(left) != is_outline(right);
}

} // namespace towpath::detail::experts
