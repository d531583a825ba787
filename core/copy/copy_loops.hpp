#pragma once

// Compiled once per instruction set. Everything here depends on a `Line` type with internal
// linkage, and calls no inline library function, so that the linker cannot hand wide code to a
// caller that checked for less.

#include <towpath/core/copy/copy_kernel.hpp>

#include <cstring>

#define XXH_INLINE_ALL
#define XXH_NO_PREFETCH
#include <xxhash.h>

namespace towpath {

/// `Line` moves one cache line with `copy` or `stream`, and has a `fence`. With
/// `has_string_moves`, its processors' `memcpy` overwrites lines without reading them first.
template <class Line>
struct copy_loops {
  static constexpr std::size_t min_long_bytes = 16 << 10;
  /// Larger runs keep the loop, since Skylake servers gain from its prefetches.
  static constexpr std::size_t max_string_bytes = 256 << 10;

  static constexpr copy_kernels kernels() {
    return {{copy<false>, move<true, false>, move<false, false>, checksum, [] {}},
            {copy<true>, move_streaming<true>, move_streaming<false>, checksum, Line::fence}};
  }

  static std::uint64_t checksum(const std::byte* chunk, std::size_t size, std::uint64_t position) {
    return place(XXH3_64bits(chunk, size), position);
  }

  /// Makes a digest depend on where its chunk lies.
  static std::uint64_t place(std::uint64_t digest, std::uint64_t position) {
    return XXH3_64bits_withSeed(&digest, sizeof digest, position);
  }

  static std::uintptr_t address(const std::byte* pointer) {
    return reinterpret_cast<std::uintptr_t>(pointer);
  }

  // By integer, since the address may lie outside any object.
  static void prefetch(const std::byte* at, std::ptrdiff_t ahead) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(address(at) + ahead));
  }

  template <bool Streaming>
  static void lines(std::byte* to, const std::byte* from, std::size_t size, std::ptrdiff_t to_ahead,
                    std::ptrdiff_t from_ahead) {
    for (std::size_t at = 0; at < size; at += cache_line) {
      prefetch(from + at, from_ahead);
      if constexpr (Streaming) {
        Line::stream(to + at, from + at);
      } else {
        prefetch(to + at, to_ahead);
        Line::copy(to + at, from + at);
      }
    }
  }

  template <bool Streaming>
  static void copy(std::byte* to, const std::byte* from, std::size_t size, std::ptrdiff_t to_ahead,
                   std::ptrdiff_t from_ahead) {
    const auto head = -address(to) % cache_line;
    const bool is_string =
        !Streaming && Line::has_string_moves && size >= min_long_bytes && size < max_string_bytes;
    if (size < head + cache_line || is_string) {
      std::memcpy(to, from, size);
      return;
    }
    const auto body = (size - head) / cache_line * cache_line;
    if (head != 0)
      Line::copy(to, from);
    // Two halves in turn keep more of memory busy than one stream does. With four, streaming stores
    // evict each other's partly written lines.
    const auto half = body >= min_long_bytes ? body / 2 / cache_line * cache_line : 0;
    for (auto at = head; at < head + half; at += cache_line) {
      lines<Streaming>(to + at, from + at, cache_line, to_ahead, from_ahead);
      lines<Streaming>(to + at + half, from + at + half, cache_line, to_ahead, from_ahead);
    }
    const auto done = head + 2 * half;
    lines<Streaming>(to + done, from + done, body - 2 * half, to_ahead, from_ahead);
    if (head + body != size)
      std::memcpy(to + head + body, from + head + body, size - head - body);
  }

  template <bool Pack, bool Streaming>
  static std::uint64_t move(const run_move& given) {
    const run_move job = given;
    alignas(cache_line) std::byte gathered[checksum_chunk];
    std::ptrdiff_t run_offset = 0;
    auto into_run = job.into_run;
    std::uint64_t sum = 0;
    for (std::size_t done = 0; done < job.size; done += checksum_chunk) {
      const auto size = job.size - done < checksum_chunk ? job.size - done : checksum_chunk;
      auto* packed = job.packed + done;
      const std::byte* hashed = packed;
      for (std::size_t at = 0; at < size;) {
        auto* local = job.run + run_offset + into_run;
        const auto piece =
            job.run_bytes - into_run < size - at ? job.run_bytes - into_run : size - at;
        if constexpr (Pack)
          lines<Streaming>(packed + at, local, piece, job.packed_ahead,
                           job.later_runs == nullptr
                               ? job.run_ahead
                               : static_cast<std::ptrdiff_t>(address(job.later_runs) + done + at -
                                                             address(local)));
        else
          lines<Streaming>(local, packed + at, piece, job.run_ahead, job.packed_ahead);
        // Streamed lines have left the cache, so the hash needs another copy of them.
        if constexpr (Pack && Streaming) {
          hashed = piece == size ? local : gathered;
          for (std::size_t line = 0; piece != size && line < piece; line += cache_line)
            Line::copy(gathered + at + line, local + line);
        }
        at += piece;
        into_run += piece;
        if (into_run == job.run_bytes) {
          into_run = 0;
          run_offset += job.run_stride;
        }
      }
      sum += size == checksum_chunk ? checksum(hashed, checksum_chunk, job.position + done)
                                    : checksum(hashed, size, job.position + done);
    }
    return sum;
  }

  /// Moves whole chunks, and hashes each line while it is in a register. That spreads the stores
  /// out, and spares the copy from which `move` hashes. The steps are XXH3's for a chunk's size.
  /// Without `flatten`, GCC makes XXH3's last step a call in all kernels, which slows them by up to
  /// a third.
  template <bool Pack>
  [[gnu::flatten]] static std::uint64_t stream_chunks(const run_move& given) {
    constexpr std::size_t count = checksum_chunk / cache_line;
    constexpr std::size_t last_secret = sizeof XXH3_kSecret - cache_line - XXH_SECRET_LASTACC_START;
    static_assert(count == (sizeof XXH3_kSecret - cache_line) / XXH_SECRET_CONSUME_RATE);
    const run_move job = given;
    const auto* source = Pack ? job.run : job.packed;
    const bool fetches_others = Pack && job.later_runs != nullptr;
    const auto* later = fetches_others ? job.later_runs : source;
    const auto ahead = fetches_others ? 0 : Pack ? job.run_ahead : job.packed_ahead;
    auto* run = job.run;
    auto into_run = job.into_run;
    std::uint64_t sum = 0;
    for (std::size_t done = 0; done < job.size; done += checksum_chunk) {
      alignas(cache_line) xxh_u64 lanes[] = XXH3_INIT_ACC;
#pragma GCC unroll 16
      for (std::size_t line = 0; line < count; ++line) {
        if (into_run == job.run_bytes) {
          into_run = 0;
          run += job.run_stride;
        }
        const auto at = done + line * cache_line;
        const auto secret = line + 1 < count ? line * XXH_SECRET_CONSUME_RATE : last_secret;
        auto* to = Pack ? job.packed + at : run + into_run;
        const auto* from = Pack ? run + into_run : job.packed + at;
        XXH3_accumulate_512(lanes, from, XXH3_kSecret + secret);
        prefetch(later, ahead + static_cast<std::ptrdiff_t>(at));
        Line::stream(to, from);
        into_run += cache_line;
      }
      sum += place(XXH3_mergeAccs(lanes, XXH3_kSecret + XXH_SECRET_MERGEACCS_START,
                                  checksum_chunk * XXH_PRIME64_1),
                   job.position + done);
    }
    return sum;
  }

  /// Streaming stores need an aligned destination.
  template <bool Pack>
  static std::uint64_t move_streaming(const run_move& job) {
    const auto bits = Pack ? address(job.packed) : address(job.run) | job.run_stride;
    if (bits % cache_line != 0)
      return move<Pack, false>(job);
    const bool fetches_in_order = !Pack || job.later_runs != nullptr || job.run_stride == 0;
    return fetches_in_order && job.size % checksum_chunk == 0 ? stream_chunks<Pack>(job)
                                                              : move<Pack, true>(job);
  }
};

} // namespace towpath
