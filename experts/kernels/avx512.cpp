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
  static constexpr bool prefetches_for_one_row = true;
  static constexpr std::size_t band_rows = 4;
  static constexpr std::size_t half_band_rows = 4;
  static constexpr std::size_t decoding_rows = 4;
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

  static floats multiply_subtract(floats a, floats b, floats c) { return _mm512_fmsub_ps(a, b, c); }
  static floats subtract_product(floats a, floats b, floats c) { return _mm512_fnmadd_ps(a, b, c); }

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

  static words look_up(const std::uint8_t (&table)[16], words nibbles) {
    return reinterpret_cast<words>(
        _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), raw(nibbles)));
  }

  /// Of each lane.
  [[gnu::always_inline]] static words byte_of(words four, std::size_t number) {
    const auto places = words{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} +
                        (0x80808000U + static_cast<std::uint32_t>(number));
    return number == 0   ? four & 0xffU
           : number == 3 ? four >> 24
                         : reinterpret_cast<words>(_mm512_shuffle_epi8(raw(four), raw(places)));
  }

  /// Four bytes, in every lane.
  static words spread(const void* from) { return load<std::uint32_t>(from) + words{}; }

  // These three sum the products of activations and of codes less `Centre`.

  template <int Centre>
  [[gnu::always_inline]] static words begin_dot(const std::int16_t (&sums)[2]) {
    if constexpr (Centre == 0)
      return words{};
    return reinterpret_cast<words>(
        _mm512_madd_epi16(raw(spread(sums)), _mm512_set1_epi16(-Centre)));
  }

  template <int /*Centre*/>
  [[gnu::always_inline]] static words add_dot(words sum, words codes, words x) {
    return reinterpret_cast<words>(_mm512_dpbusd_epi32(raw(sum), raw(codes), raw(x)));
  }

  template <int /*Centre*/>
  [[gnu::always_inline]] static words end_dot(words sum) {
    return sum;
  }
};

} // namespace

constinit const expert_kernel avx512_kernel = vector_loops<avx512>::kernel(1);

} // namespace towpath::detail::experts
