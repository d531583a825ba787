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
constexpr std::array<dtype_facts, 18> table{{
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
}};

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
