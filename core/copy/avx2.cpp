#include <immintrin.h>

#include <towpath/core/copy/copy_loops.hpp>

namespace towpath {
namespace {

struct avx2_line {
  static constexpr bool has_string_moves = false;

  static __m256i load(const std::byte* from, int half) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + half);
  }

  static void copy(std::byte* to, const std::byte* from) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), load(from, 0));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to) + 1, load(from, 1));
  }

  static void stream(std::byte* to, const std::byte* from) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), load(from, 0));
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + 1, load(from, 1));
  }

  static void fence() { _mm_sfence(); }
};

} // namespace

constinit const copy_kernels avx2_copy_kernels = copy_loops<avx2_line>::kernels();

} // namespace towpath
