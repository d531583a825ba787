#pragma once

#include <towpath/core/result.hpp>

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace towpath {

/// The type of a tensor's elements. The numbers are part of keys and messages and never change.
enum class dtype : std::uint8_t {
  f32 = 1,
  f16 = 2,
  bf16 = 3,
  f8_e4m3 = 4,
  f8_e5m2 = 5,
  f64 = 6,
  i8 = 7,
  i16 = 8,
  i32 = 9,
  i64 = 10,
  u8 = 11,
  u16 = 12,
  u32 = 13,
  u64 = 14,
  boolean = 15,
  complex64 = 16,
  complex128 = 17,
  f8_e4m3fnuz = 18,
  f8_e5m2fnuz = 19,
  f8_e8m0 = 20,
  f8_e3m4 = 21,
  /// With infinities, which `f8_e4m3` lacks.
  f8_e4m3_ieee = 22,
  f8_e4m3b11fnuz = 23,
  f8_e5m3 = 24,
  complex32 = 25,
  bcomplex32 = 26,
  // In these, an element is a whole byte or two, whatever is packed into it.
  f4_e2m1_x2 = 27,
  bits1x8 = 28,
  bits2x4 = 29,
  bits4x2 = 30,
  bits8 = 31,
  bits16 = 32,
  // In these, each value has a byte to itself, as in PyTorch and NumPy.
  f4_e2m1 = 33,
  f6_e2m3 = 34,
  f6_e3m2 = 35,
  i1 = 36,
  i2 = 37,
  i3 = 38,
  i4 = 39,
  i5 = 40,
  i6 = 41,
  i7 = 42,
  u1 = 43,
  u2 = 44,
  u3 = 45,
  u4 = 46,
  u5 = 47,
  u6 = 48,
  u7 = 49,
};

/// The bytes in one element, or 0 for a number that is no `dtype`.
std::size_t size_of(dtype type);

/// The name that PyTorch or ml_dtypes uses, such as "bfloat16".
std::string_view to_string(dtype type);

/// Reads that name, or a short one such as "bf16".
result<dtype> parse_dtype(std::string_view name);

} // namespace towpath
