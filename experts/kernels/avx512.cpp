#include <towpath/experts/kernels/vector_loops.hpp>

// GCC 12 warns about the undefined vectors in its own header.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

namespace towpath::detail::experts {
namespace {

struct avx512 {
  using floats = float __attribute__((vector_size(64)));
  using words = std::uint32_t __attribute__((vector_size(64)));
  using integers = std::int32_t __attribute__((vector_size(64)));

  static constexpr bool has_bf16_products = true;
  static constexpr std::size_t streamed_rows = 4;
  static constexpr std::size_t tile_rows = 8;
  static constexpr std::size_t tile_panels = 2;

  static __m512i raw(words value) { return reinterpret_cast<__m512i>(value); }
  static __m128i sixteen_bytes(const std::byte* from) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  }
  static __m256i sixteen_halves(const std::byte* from) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  }

  static floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }

  static floats add_pair_products(floats sum, words a, words b) {
    return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
  }

  static __m256bh narrow_bf16(floats values) { return _mm512_cvtneps_pbh(values); }

  static words widen_bytes(const std::byte* from) {
    return reinterpret_cast<words>(_mm512_cvtepu8_epi32(sixteen_bytes(from)));
  }

  static words widen_halves(const std::byte* from) {
    return reinterpret_cast<words>(_mm512_cvtepu16_epi32(sixteen_halves(from)));
  }

  static floats widen_f16(const std::byte* from) { return _mm512_cvtph_ps(sixteen_halves(from)); }

  static floats widen_fp8_by_256(const std::byte* from) {
    const auto shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(sixteen_bytes(from)), 7);
    return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted));
  }

  /// Of each lane's low nibble.
  static floats widen_fp4(words nibbles) {
    return _mm512_permutexvar_ps(
        raw(nibbles), floats{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6});
  }

  [[gnu::always_inline]] static integers dot_unsigned(const words (&quads)[8],
                                                      const int8_group& x) {
    auto sum = _mm512_setzero_si512();
#pragma GCC unroll 8
    for (std::size_t quad = 0; quad < 8; ++quad)
      sum = _mm512_dpbusd_epi32(sum, raw(quads[quad]),
                                _mm512_broadcastd_epi32(_mm_loadu_si32(x.values + 4 * quad)));
    return reinterpret_cast<integers>(sum);
  }

  [[gnu::always_inline]] static integers dot_nibbles(const words (&quads)[8], const int8_group& x) {
    return dot_unsigned(quads, x) - 8 * x.sum;
  }

  [[gnu::always_inline]] static integers dot_bytes(const words (&quads)[8], const int8_group& x) {
    return dot_unsigned(quads, x) - 128 * x.sum;
  }
};

} // namespace

constinit const expert_kernel avx512_kernel = vector_loops<avx512>::kernel(1);

} // namespace towpath::detail::experts
