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
};

/// The bytes in one element, or 0 for a number that is no `dtype`.
std::size_t size_of(dtype type);

/// The name that PyTorch uses, such as "bfloat16".
std::string_view to_string(dtype type);

/// Reads that name, or a short one such as "bf16".
result<dtype> parse_dtype(std::string_view name);

} // namespace towpath
