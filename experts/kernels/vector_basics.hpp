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

inline constexpr std::size_t cache_line = 64;

/// How far ahead of its reading a kernel prefetches each panel.
inline constexpr std::size_t stream_ahead = 512;

template <weight_format Format>
inline constexpr std::size_t panel_bytes_of = facts_of[static_cast<int>(Format)].panel_bytes;

/// One group of some of a band's panels.
struct panels {
  const std::byte* first;
  std::size_t apart;
};

template <weight_format Format>
[[gnu::always_inline]] static inline panels panels_of(const band_job& job, std::size_t group) {
  const auto& matrix = *job.matrix;
  return {matrix.data + (job.band * matrix.groups + group) * panel_bytes_of<Format>,
          matrix.bands * matrix.groups * panel_bytes_of<Format>};
}

/// Prefetches one of `Steps` shares of what follows a group, in each of some panels.
template <weight_format Format, std::size_t Steps, std::size_t Panels = band_panels>
[[gnu::always_inline]] static inline void stream(panels weights, std::size_t step) {
  constexpr auto bytes = panel_bytes_of<Format>;
  constexpr auto lines = (bytes + Steps * cache_line - 1) / (Steps * cache_line);
#pragma GCC unroll 32
  for (std::size_t at = 0; at < lines * Panels; ++at)
    prefetch(weights.first, at / lines * weights.apart + stream_ahead + step * bytes / Steps +
                                at % lines * cache_line);
}

} // namespace towpath::detail::experts
