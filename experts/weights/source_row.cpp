#include <towpath/experts/weights/source_row.hpp>

#include <towpath/experts/weights/floats.hpp>

#include <algorithm>
#include <cstring>
#include <vector>

namespace towpath::detail::experts {

using enum weight_format;

void widen_codes(weight_format format, const group_scaling& by, const std::uint8_t* codes,
                 std::size_t first, std::span<float> into) {
  constexpr auto half = group_inputs / 2;
  const auto each = [&](auto weight) {
    for (std::size_t at = 0; at < into.size(); ++at)
      into[at] = weight(codes[at], first + at >= half);
  };
  const auto linear = [&](float zero, float low, float high, float offset = 0) {
    each([=](float code, bool is_high) { return (code - zero) * (is_high ? high : low) - offset; });
  };
  const auto fp4 = [&](float low, float high) {
    each([=](unsigned code, bool is_high) { return from_fp4(code) * (is_high ? high : low); });
  };
  const float low = by.inner[0];
  const float high = by.inner[1];
  switch (format) {
  case int8:
  case int4: {
    const auto scale = from_bf16(std::bit_cast<std::uint16_t>(by.inner));
    return linear(format == int8 ? 128 : 8, scale, scale);
  }
  case q4_k:
  case q5_k:
    return linear(0, by.scale * low, by.scale * low, by.offset * high);
  case q6_k:
    return linear(32, by.scale * (low - 128), by.scale * (high - 128));
  case nvfp4:
    return fp4(from_f8_e4m3(by.inner[0]) * by.scale, from_f8_e4m3(by.inner[1]) * by.scale);
  case mxfp4:
  case gguf_mxfp4: {
    const auto scale = std::bit_cast<float>(std::uint32_t{by.inner[0]} << 23U);
    return fp4(scale, scale);
  }
  default:
    return linear(by.offset, by.scale, by.scale);
  }
}

group_scaling source_row::scaling_of(std::size_t group) const {
  group_scaling by{.offset = format == q8 ? 128.0F : 8.0F};
  if (scales != nullptr)
    by.scale = scales[group / groups_per_scale];
  if (offsets != nullptr)
    by.offset = offsets[group / groups_per_scale];
  for (std::size_t at = 0, count = facts(format).inner_scales; at < count; ++at)
    by.inner.at(at) = std::to_integer<std::uint8_t>(inner[group * count + at]);
  return by;
}

void source_row::widen(std::span<float> into) const {
  if (order != nullptr) {
    auto as_stored = *this;
    as_stored.order = nullptr;
    std::vector<float> stored(inputs);
    as_stored.widen(stored);
    for (std::size_t at = 0; at < inputs; ++at)
      if (order[at] < into.size())
        into[order[at]] = stored[at];
    return;
  }
  if (format < fp8)
    return detail::experts::widen(values, dtype_of(format), into);
  for (std::size_t first = 0; first < into.size(); first += group_inputs) {
    const auto part = into.subspan(first, std::min(group_inputs, into.size() - first));
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(values) + first;
    const auto by = scaling_of(first / group_inputs);
    if (format == fp8)
      std::transform(bytes, bytes + part.size(), part.begin(),
                     [&by](std::uint8_t bits) { return from_f8_e4m3(bits) * by.scale; });
    else
      widen_codes(format, by, bytes, 0, part);
  }
}

} // namespace towpath::detail::experts
