#include <towpath/experts/kernels/vector_loops.hpp>

#include <immintrin.h>

namespace towpath::detail::experts {
namespace {

struct avx2 {
  using floats = float __attribute__((vector_size(32)));
  using words = std::uint32_t __attribute__((vector_size(32)));
  using integers = std::int32_t __attribute__((vector_size(32)));

  static constexpr bool has_bf16_products = false;
  static constexpr std::size_t streamed_rows = 1;
  static constexpr std::size_t tile_rows = 6;
  static constexpr std::size_t tile_panels = 1;

  static __m256i raw(words value) { return reinterpret_cast<__m256i>(value); }
  static __m128i eight_bytes(const std::byte* from) { return _mm_loadu_si64(from); }
  static __m128i eight_halves(const std::byte* from) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  }

  /// Left to pick the instruction's form, GCC moves sums between registers, and spills them.
  static floats multiply_add(floats a, floats b, floats c) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "xm"(b));
    return c;
  }

  static words widen_bytes(const std::byte* from) {
    return reinterpret_cast<words>(_mm256_cvtepu8_epi32(eight_bytes(from)));
  }

  static words widen_halves(const std::byte* from) {
    return reinterpret_cast<words>(_mm256_cvtepu16_epi32(eight_halves(from)));
  }

  static floats widen_f16(const std::byte* from) { return _mm256_cvtph_ps(eight_halves(from)); }

  static floats widen_fp8_by_256(const std::byte* from) {
    const auto shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(eight_bytes(from)), 7);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted));
  }

  /// Of each lane's low nibble.
  static floats widen_fp4(words nibbles) {
    const auto magnitude =
        _mm256_permutevar8x32_ps(floats{0, 0.5, 1, 1.5, 2, 3, 4, 6}, raw(nibbles));
    return reinterpret_cast<floats>(reinterpret_cast<words>(magnitude) |
                                    (nibbles << 28 & 0x80000000U));
  }

  static __m256i quad_of(const int8_group& x, std::size_t quad) {
    return _mm256_broadcastd_epi32(_mm_loadu_si32(x.values + 4 * quad));
  }

  static integers add_neighbours(__m256i halves) {
    return reinterpret_cast<integers>(_mm256_madd_epi16(halves, _mm256_set1_epi16(1)));
  }

  /// Sixteen products of a nibble and a byte still fit 16 bits.
  [[gnu::always_inline]] static integers dot_nibbles(const words (&quads)[8], const int8_group& x) {
    auto halves = _mm256_setzero_si256();
#pragma GCC unroll 8
    for (std::size_t quad = 0; quad < 8; ++quad)
      halves = _mm256_add_epi16(halves, _mm256_maddubs_epi16(raw(quads[quad]), quad_of(x, quad)));
    return add_neighbours(halves) - 8 * x.sum;
  }

  /// Two products of whole bytes would overflow, so the sign moves to the activations.
  [[gnu::always_inline]] static integers dot_bytes(const words (&quads)[8], const int8_group& x) {
    integers sum = {};
#pragma GCC unroll 8
    for (std::size_t quad = 0; quad < 8; ++quad) {
      const auto weights = raw(quads[quad] ^ 0x80808080U);
      sum += add_neighbours(_mm256_maddubs_epi16(_mm256_abs_epi8(weights),
                                                 _mm256_sign_epi8(quad_of(x, quad), weights)));
    }
    return sum;
  }
};

} // namespace

constinit const expert_kernel avx2_kernel = vector_loops<avx2>::kernel(1);

} // namespace towpath::detail::experts
