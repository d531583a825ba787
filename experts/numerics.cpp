#include <towpath/experts/numerics.hpp>

#include <fmt/core.h>

#include <optional>

namespace towpath::detail::experts {
namespace {

/// The weights' format, if the kernel is one of those that do the same operations in the same
/// order.
std::optional<std::string_view> vector_format(std::string_view numerics) {
  for (const std::string_view kernel : {"avx2/1/", "avx512/1/"})
    if (numerics.starts_with(kernel))
      return numerics.substr(kernel.size());
  return std::nullopt;
}

} // namespace

agreement compare_numerics(std::string_view left, std::string_view right) {
  if (left == right)
    return agreement::all;
  const auto format = vector_format(left);
  if (!format || format != vector_format(right))
    return agreement::none;
  // AVX-512 multiplies pairs of bfloat16 with one instruction, which rounds in its own way.
  return format == "bf16" ? agreement::all_but_bf16 : agreement::all;
}

std::string describe_difference(std::string_view own, std::string_view other) {
  return fmt::format(
      "{} gives other bits than {}{}", own, other,
      compare_numerics(own, other) == agreement::all_but_bf16 ? " for bfloat16 activations" : "");
}

} // namespace towpath::detail::experts
