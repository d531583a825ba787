#include <towpath/core/dtype.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <array>

namespace towpath {
namespace {

struct dtype_facts {
  std::string_view name;
  std::string_view short_name;
  std::size_t size;
};

// Indexed by the enumerator's number.
constexpr std::array<dtype_facts, 50> table{{
    {"unknown", "unknown", 0},
    {"float32", "f32", 4},
    {"float16", "f16", 2},
    {"bfloat16", "bf16", 2},
    {"float8_e4m3fn", "f8_e4m3", 1},
    {"float8_e5m2", "f8_e5m2", 1},
    {"float64", "f64", 8},
    {"int8", "i8", 1},
    {"int16", "i16", 2},
    {"int32", "i32", 4},
    {"int64", "i64", 8},
    {"uint8", "u8", 1},
    {"uint16", "u16", 2},
    {"uint32", "u32", 4},
    {"uint64", "u64", 8},
    {"bool", "boolean", 1},
    {"complex64", "complex64", 8},
    {"complex128", "complex128", 16},
    {"float8_e4m3fnuz", "f8_e4m3fnuz", 1},
    {"float8_e5m2fnuz", "f8_e5m2fnuz", 1},
    {"float8_e8m0fnu", "f8_e8m0", 1},
    {"float8_e3m4", "f8_e3m4", 1},
    {"float8_e4m3", "f8_e4m3_ieee", 1},
    {"float8_e4m3b11fnuz", "f8_e4m3b11fnuz", 1},
    {"float8_e5m3fnu", "f8_e5m3", 1},
    {"complex32", "complex32", 4},
    {"bcomplex32", "bcomplex32", 4},
    {"float4_e2m1fn_x2", "f4_e2m1_x2", 1},
    {"bits1x8", "bits1x8", 1},
    {"bits2x4", "bits2x4", 1},
    {"bits4x2", "bits4x2", 1},
    {"bits8", "bits8", 1},
    {"bits16", "bits16", 2},
    {"float4_e2m1fn", "f4_e2m1", 1},
    {"float6_e2m3fn", "f6_e2m3", 1},
    {"float6_e3m2fn", "f6_e3m2", 1},
    {"int1", "i1", 1},
    {"int2", "i2", 1},
    {"int3", "i3", 1},
    {"int4", "i4", 1},
    {"int5", "i5", 1},
    {"int6", "i6", 1},
    {"int7", "i7", 1},
    {"uint1", "u1", 1},
    {"uint2", "u2", 1},
    {"uint3", "u3", 1},
    {"uint4", "u4", 1},
    {"uint5", "u5", 1},
    {"uint6", "u6", 1},
    {"uint7", "u7", 1},
}};
static_assert(table.size() == static_cast<std::size_t>(dtype::u7) + 1);

const dtype_facts& facts_of(dtype type) {
  const auto index = static_cast<std::size_t>(type);
  return table[index < table.size() ? index : 0];
}

} // namespace

std::size_t size_of(dtype type) {
  return facts_of(type).size;
}

std::string_view to_string(dtype type) {
  return facts_of(type).name;
}

result<dtype> parse_dtype(std::string_view name) {
  std::vector<std::string> known;
  for (std::size_t index = 1; index < table.size(); ++index) {
    if (name == table[index].name || name == table[index].short_name)
      return static_cast<dtype>(index);
    known.emplace_back(table[index].name);
  }
  return fail(errc::invalid_argument, "unknown dtype {}; known: {}", quote(name), join(known));
}

} // namespace towpath
