#pragma once

// The vector_*.hpp files are compiled once for each instruction set. Everything in them has
// internal linkage, or depends on an `Isa` type that has, and calls no inline library function. So
// the linker cannot hand wide code to a caller that checked for less.

#include <towpath/experts/kernels/kernel.hpp>

namespace towpath::detail::experts {

/// Adding this leaves the nearest integer in a float's low bits.
inline constexpr float rounder = 0x1.8p23F;

template <class T>
[[gnu::always_inline]] static inline T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
[[gnu::always_inline]] static inline void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

/// By integer, since the address may lie outside any object.
[[gnu::always_inline]] static inline void prefetch(const std::byte* start, std::size_t offset) {
  const auto address = reinterpret_cast<std::uintptr_t>(start) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address)); // NOLINT(performance-no-int-to-ptr)
}

} // namespace towpath::detail::experts
