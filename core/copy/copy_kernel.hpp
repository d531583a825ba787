#pragma once

// Internal. It is installed only because the transport interface includes it.

#include <cstddef>
#include <cstdint>

namespace towpath {

inline constexpr std::size_t cache_line = 64;

/// Checksums are sums over chunks of this size. It is small enough that hashing one chunk hides
/// behind the memory traffic of the next.
inline constexpr std::size_t checksum_chunk = 1024;

/// A stretch of bytes to move between packed memory and equally spaced runs.
struct run_move {
  std::byte* packed;
  /// The start of the run in which the stretch begins, and how far into that run it begins.
  std::byte* run;
  std::size_t into_run;
  /// `into_run`, `run_bytes` and `size` are multiples of `cache_line`.
  std::size_t run_bytes;
  std::ptrdiff_t run_stride;
  std::size_t size;
  /// Where the stretch lies in its record. Chunks are counted from the start of the stretch.
  std::uint64_t position;
  /// How far ahead of the current address each side will be working shortly.
  std::ptrdiff_t packed_ahead;
  std::ptrdiff_t run_ahead;
  /// If set, the runs are in the cache already, and `size` bytes from here are fetched instead.
  const std::byte* later_runs = nullptr;
};

/// The inner loops of all copies, for one instruction set and one kind of store.
struct copy_kernel {
  /// Copies any bytes. `*_ahead` are as in `run_move`.
  void (*copy)(std::byte* to, const std::byte* from, std::size_t size, std::ptrdiff_t to_ahead,
               std::ptrdiff_t from_ahead);
  /// Each returns the checksum of the stretch.
  std::uint64_t (*pack)(const run_move&);
  std::uint64_t (*unpack)(const run_move&);
  /// The checksum of one chunk.
  std::uint64_t (*checksum)(const std::byte* chunk, std::size_t size, std::uint64_t position);
  /// Orders this thread's earlier stores before its later ones.
  void (*fence)();
};

/// What a backend of the kind "copy" holds.
struct copy_kernels {
  copy_kernel cached;
  copy_kernel streaming;
};

extern const copy_kernels portable_copy_kernels;
extern const copy_kernels avx2_copy_kernels;
extern const copy_kernels avx512_copy_kernels;

} // namespace towpath
