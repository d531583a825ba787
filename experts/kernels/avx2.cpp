#include <towpath/experts/kernels/vector_loops.hpp>

#include <immintrin.h>

namespace towpath::detail::experts {
namespace {

struct avx2 {
  using floats = float __attribute__((vector_size(32)));
  using words = std::uint32_t __attribute__((vector_size(32)));
  using integers = std::int32_t __attribute__((vector_size(32)));

  static constexpr bool has_bf16_products = false;
  /// For one row of floats the processor's own prefetcher keeps up, and is only disturbed.
  static constexpr bool prefetches_for_one_row = false;
  /// The most rows of a tile: of a whole band, of half of one, of four vectors that are decoded as
  /// they are used, and of `tile_panels`.
  static constexpr std::size_t band_rows = 1;
  static constexpr std::size_t half_band_rows = 3;
  static constexpr std::size_t decoding_rows = 2;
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

  /// Four bytes, in every lane. Loaded as a float they take no arithmetic unit.
  static words spread(const void* from) {
    words all;
    asm("vbroadcastss %1, %0" : "=x"(all) : "m"(*static_cast<const char(*)[4]>(from)));
    return all;
  }

  static words add_neighbours(__m256i halves) {
    return reinterpret_cast<words>(_mm256_madd_epi16(halves, _mm256_set1_epi16(1)));
  }

  // These three sum the products of activations and of codes less `Centre`. For codes of under 8
  // bits a lane has two sums of 16 bits until the end, which may wrap around on their way.

  template <int Centre>
  [[gnu::always_inline]] static words begin_dot(const std::int16_t (&sums)[2]) {
    if constexpr (Centre == 0 || Centre == 128)
      return words{};
    return reinterpret_cast<words>(
        _mm256_mullo_epi16(raw(spread(sums)), _mm256_set1_epi16(-Centre)));
  }

  template <int Centre>
  [[gnu::always_inline]] static words add_dot(words sum, words codes, words x) {
    if constexpr (Centre == 128) {
      // Two products of whole bytes would overflow, so the sign moves to the activations.
      const auto weights = raw(codes ^ 0x80808080U);
      sum += add_neighbours(
          _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(raw(x), weights)));
    } else {
      sum = reinterpret_cast<words>(
          _mm256_add_epi16(raw(sum), _mm256_maddubs_epi16(raw(codes), raw(x))));
    }
    // Or else GCC computes all terms before it adds any, and spills them.
    asm volatile("" : "+x"(sum));
    return sum;
  }

  template <int Centre>
  [[gnu::always_inline]] static words end_dot(words sum) {
    return Centre == 128 ? sum : add_neighbours(raw(sum));
  }
};

} // namespace

constinit const expert_kernel avx2_kernel = vector_loops<avx2>::kernel(1);

} // namespace towpath::detail::experts
