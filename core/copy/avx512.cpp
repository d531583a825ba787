// GCC 12 warns about the deliberately undefined vectors inside its own AVX-512 intrinsics.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

#include <towpath/core/copy/copy_loops.hpp>

namespace towpath {
namespace {

struct avx512_line {
  static constexpr bool has_string_moves = true;

  static void copy(std::byte* to, const std::byte* from) {
    _mm512_storeu_si512(to, _mm512_loadu_si512(from));
  }

  static void stream(std::byte* to, const std::byte* from) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
  }

  static void fence() { _mm_sfence(); }
};

} // namespace

constinit const copy_kernels avx512_copy_kernels = copy_loops<avx512_line>::kernels();

} // namespace towpath
