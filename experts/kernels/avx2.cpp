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

  static floats multiply_subtract(floats a, floats b, floats c) { return _mm256_fmsub_ps(a, b, c); }
  static floats subtract_product(floats a, floats b, floats c) { return _mm256_fnmadd_ps(a, b, c); }

  static words look_up(const std::uint8_t (&table)[16], words nibbles) {
    return reinterpret_cast<words>(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), raw(nibbles)));
  }

  /// Of each lane.
  [[gnu::always_inline]] static words byte_of(words four, std::size_t number) {
    const auto places =
        words{0, 4, 8, 12, 0, 4, 8, 12} + (0x80808000U + static_cast<std::uint32_t>(number));
    return number == 0   ? four & 0xffU
           : number == 3 ? four >> 24
                         : reinterpret_cast<words>(_mm256_shuffle_epi8(raw(four), raw(places)));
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

  static __m256i quad_of(const int8_group& x, std::size_t quad) {
    return _mm256_broadcastd_epi32(_mm_loadu_si32(x.values + 4 * quad));
  }

  static integers add_neighbours(__m256i halves) {
    return reinterpret_cast<integers>(_mm256_madd_epi16(halves, _mm256_set1_epi16(1)));
  }

  /// The sums of some quads of codes times the activations from the quad `first` on.
  template <int MaxCode, std::size_t Quads>
  [[gnu::always_inline]] static integers dot(const words* codes, const int8_group& x,
                                             std::size_t first) {
    integers sum = {};
    if constexpr (MaxCode == UINT8_MAX) {
      // Two products of whole bytes would overflow 16 bits, so the sign moves to the activations.
#pragma GCC unroll 8
      for (std::size_t quad = 0; quad < Quads; ++quad) {
        const auto weights = raw(codes[quad] ^ 0x80808080U);
        sum += add_neighbours(_mm256_maddubs_epi16(_mm256_abs_epi8(weights),
                                                   _mm256_sign_epi8(quad_of(x, quad), weights)));
      }
      return sum + 128 * x.sum;
    } else {
      // The products of so many quads still fit 16 bits.
      constexpr std::size_t run = MaxCode < 16 ? 8 : MaxCode < 32 ? 4 : 2;
#pragma GCC unroll 8
      for (std::size_t begin = 0; begin < Quads; begin += run) {
        auto halves = _mm256_setzero_si256();
#pragma GCC unroll 8
        for (auto quad = begin; quad < begin + run; ++quad)
          halves = _mm256_add_epi16(
              halves, _mm256_maddubs_epi16(raw(codes[quad]), quad_of(x, first + quad)));
        sum += add_neighbours(halves);
      }
      return sum;
    }
  }
};

} // namespace

constinit const expert_kernel avx2_kernel = vector_loops<avx2>::kernel(1);

} // namespace towpath::detail::experts
