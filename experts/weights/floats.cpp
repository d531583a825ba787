#include <towpath/experts/weights/floats.hpp>

#include <cstring>

namespace towpath::detail::experts {
namespace {

template <class Convert>
void widen_halves(const std::byte* from, std::span<float> to, Convert convert) {
  for (std::size_t at = 0; at < to.size(); ++at) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, from + 2 * at, sizeof bits);
    to[at] = convert(bits);
  }
}

template <class Convert>
void narrow_halves(std::span<const float> from, std::byte* to, Convert convert) {
  for (std::size_t at = 0; at < from.size(); ++at) {
    const std::uint16_t bits = convert(from[at]);
    std::memcpy(to + 2 * at, &bits, sizeof bits);
  }
}

} // namespace

float from_f16(std::uint16_t bits) {
  const std::uint32_t rest = bits & 0x7fffU;
  const auto magnitude = rest < 0x400    ? static_cast<float>(rest) * 0x1p-24F
                         : rest < 0x7c00 ? std::bit_cast<float>((rest << 13U) + (112U << 23U))
                                         : std::bit_cast<float>(rest << 13U | 0x7f800000U);
  return bits == rest ? magnitude : -magnitude;
}

std::uint16_t to_f16(float value) {
  const auto sign = std::bit_cast<std::uint32_t>(value) >> 16U & 0x8000U;
  const auto magnitude = std::fabs(value);
  const auto bits = std::bit_cast<std::uint32_t>(magnitude);
  const auto rest = std::isnan(value)    ? 0x7e00U
                    : magnitude >= 65520 ? 0x7c00U
                    : magnitude < 0x1p-14F
                        ? static_cast<std::uint32_t>(std::lrint(magnitude * 0x1p24F))
                        : (bits - (112U << 23U) + 0xfffU + (bits >> 13U & 1U)) >> 13U;
  return static_cast<std::uint16_t>(sign | rest);
}

float from_f8_e4m3(std::uint8_t bits) {
  // In a half's fields, the same bits mean 256 times less.
  return 256 * from_f16(static_cast<std::uint16_t>((bits & 0x80U) << 8U | (bits & 0x7fU) << 7U));
}

bool is_plain_float(dtype type) {
  return type == dtype::f32 || type == dtype::f16 || type == dtype::bf16;
}

void widen(const std::byte* from, dtype type, std::span<float> to) {
  if (type == dtype::bf16)
    widen_halves(from, to, [](std::uint16_t bits) { return from_bf16(bits); });
  else if (type == dtype::f16)
    widen_halves(from, to, [](std::uint16_t bits) { return from_f16(bits); });
  else if (!to.empty())
    std::memcpy(to.data(), from, to.size_bytes());
}

void narrow(std::span<const float> from, dtype type, std::byte* to) {
  if (type == dtype::bf16)
    narrow_halves(from, to, [](float value) { return to_bf16(value); });
  else if (type == dtype::f16)
    narrow_halves(from, to, [](float value) { return to_f16(value); });
  else if (!from.empty())
    std::memcpy(to, from.data(), from.size_bytes());
}

} // namespace towpath::detail::experts
