#include <towpath/experts/weights/packing.hpp>

#include <towpath/core/os/per_thread.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/weights/floats.hpp>

#include <algorithm>
#include <cstring>
#include <vector>

namespace towpath::detail::experts {
namespace {

using enum weight_format;

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

std::size_t panel_bytes(weight_format format) {
  return panel_bytes_of[static_cast<int>(format)];
}

std::byte* panel_of(const packed_matrix& matrix, std::size_t output, std::size_t group) {
  const auto stream = output % band_outputs / panel_outputs;
  const auto panel = (stream * matrix.bands + output / band_outputs) * matrix.groups + group;
  return matrix.data + panel * panel_bytes(matrix.format);
}

float& fp8_scale_of(const packed_matrix& matrix, std::size_t output, std::size_t group) {
  const auto row = output / band_outputs * divide_up(matrix.groups, matrix.groups_per_scale) +
                   group / matrix.groups_per_scale;
  return matrix.scales[row * band_outputs + output % band_outputs];
}

/// Where a panel's scales for mxfp4, int8 and int4 begin.
std::size_t value_bytes(weight_format format) {
  return panel_outputs * group_inputs / (format == int8 ? 1 : 2);
}

/// Deals a row's bytes out in units, of which each output has one in every line of a panel.
template <std::size_t Unit>
void deal(const packed_matrix& matrix, std::size_t output, std::span<const std::byte> bytes,
          std::size_t units_per_group) {
  for (std::size_t group = 0; !bytes.empty(); ++group) {
    auto* to = panel_of(matrix, output, group) + output % panel_outputs * Unit;
    for (std::size_t unit = 0; unit < units_per_group && !bytes.empty();
         ++unit, to += panel_outputs * Unit) {
      if (bytes.size() >= Unit)
        std::memcpy(to, bytes.data(), Unit);
      else
        std::ranges::copy(bytes, to);
      bytes = bytes.subspan(std::min(Unit, bytes.size()));
    }
  }
}

/// A scale for each 32 weights. For int4 the largest takes the value -8, which has no opposite.
void quantise(const packed_matrix& matrix, std::size_t output, const source_row& row) {
  const bool wide = matrix.format == int8;
  const auto [least, most] = wide ? std::pair{-127.0F, 127.0F} : std::pair{-8.0F, 7.0F};
  auto& values = per_thread<std::vector<float>, packed_matrix>();
  values.assign(matrix.groups * group_inputs, 0);
  row.widen(std::span{values}.first(row.inputs));
  for (std::size_t group = 0; group < matrix.groups; ++group) {
    const auto part = std::span{values}.subspan(group * group_inputs, group_inputs);
    const auto extreme = *std::ranges::max_element(
        part, {}, [](float each) { return std::bit_cast<std::uint32_t>(each) << 1U; });
    const auto scale = to_bf16(extreme / least);
    const auto inverse = std::isnormal(from_bf16(scale)) ? 1 / from_bf16(scale) : 0;
    std::array<std::uint8_t, group_inputs> codes{};
    for (std::size_t at = 0; at < group_inputs; ++at) {
      const auto scaled = part[at] * inverse;
      const auto clamped = scaled > least ? std::min(scaled, most) : least;
      codes[at] = static_cast<std::uint8_t>(clamped + (wide ? 128.5F : 8.5F));
    }
    for (std::size_t at = 0; !wide && at < group_inputs / 2; ++at)
      codes[at] = static_cast<std::uint8_t>(codes[at] | codes[at + group_inputs / 2] << 4U);
    auto* panel = panel_of(matrix, output, group);
    const auto lane = output % panel_outputs;
    for (std::size_t quad = 0; quad < (wide ? 8 : 4); ++quad)
      std::memcpy(panel + (quad * panel_outputs + lane) * 4, &codes[quad * 4], 4);
    std::memcpy(panel + value_bytes(matrix.format) + lane * sizeof scale, &scale, sizeof scale);
  }
}

} // namespace

std::string_view to_string(weight_format format) {
  constexpr std::array<std::string_view, all_weight_formats.size()> names{
      "f32", "f16", "bf16", "fp8", "mxfp4", "int8", "int4"};
  return names.at(static_cast<std::size_t>(format));
}

void source_row::widen(std::span<float> into) const {
  if (format != fp8 && format != mxfp4)
    return detail::experts::widen(values,
                                  format == f32   ? dtype::f32
                                  : format == f16 ? dtype::f16
                                                  : dtype::bf16,
                                  into);
  for (std::size_t at = 0; at < into.size(); ++at) {
    const auto group = at / group_inputs;
    into[at] = format == fp8 ? from_f8_e4m3(read<std::uint8_t>(values + at)) *
                                   read<float>(scales + group / groups_per_scale * sizeof(float))
                             : from_mxfp4(read<std::uint8_t>(values + at / 2) >> at % 2 * 4 & 15U,
                                          read<std::uint8_t>(scales + group));
  }
}

std::size_t data_bytes(const packed_matrix& matrix) {
  return matrix.bands * matrix.groups * band_panels * panel_bytes(matrix.format);
}

std::size_t scale_count(const packed_matrix& matrix) {
  return matrix.format == fp8
             ? matrix.bands * divide_up(matrix.groups, matrix.groups_per_scale) * band_outputs
             : 0;
}

void pack_row(const packed_matrix& matrix, std::size_t output, const source_row& row) {
  switch (matrix.format) {
  case f32:
    return deal<4>(matrix, output, {row.values, row.inputs * 4}, group_inputs);
  case f16:
    return deal<2>(matrix, output, {row.values, row.inputs * 2}, group_inputs);
  case bf16:
    return deal<4>(matrix, output, {row.values, row.inputs * 2}, group_inputs / 2);
  case fp8:
    for (std::size_t group = 0; group < matrix.groups; group += row.groups_per_scale)
      fp8_scale_of(matrix, output, group) =
          read<float>(row.scales + group / row.groups_per_scale * sizeof(float));
    return deal<1>(matrix, output, {row.values, row.inputs}, group_inputs);
  case mxfp4:
    for (std::size_t group = 0; group < matrix.groups; ++group)
      panel_of(matrix, output, group)[value_bytes(mxfp4) + output % panel_outputs] =
          row.scales[group];
    return deal<4>(matrix, output, {row.values, row.inputs / 2}, group_inputs / 8);
  case int8:
  case int4:
    return quantise(matrix, output, row);
  }
}

float weight_at(const packed_matrix& matrix, std::size_t output, std::size_t input) {
  const auto* panel = panel_of(matrix, output, input / group_inputs);
  const auto lane = output % panel_outputs;
  const auto at = input % group_inputs;
  const auto unit = [&](std::size_t line, std::size_t bytes) {
    return panel + (line * panel_outputs + lane) * bytes;
  };
  switch (matrix.format) {
  case f32:
    return read<float>(unit(at, 4));
  case f16:
    return from_f16(read<std::uint16_t>(unit(at, 2)));
  case bf16:
    return from_bf16(read<std::uint16_t>(unit(at / 2, 4) + at % 2 * 2));
  case fp8:
    return from_f8_e4m3(read<std::uint8_t>(unit(at, 1))) *
           fp8_scale_of(matrix, output, input / group_inputs);
  case mxfp4:
    return from_mxfp4(read<std::uint32_t>(unit(at / 8, 4)) >> at % 8 * 4 & 15U,
                      read<std::uint8_t>(panel + value_bytes(mxfp4) + lane));
  default:
    const int code =
        matrix.format == int8
            ? read<std::uint8_t>(unit(at / 4, 4) + at % 4) - 128
            : (read<std::uint8_t>(unit(at % 16 / 4, 4) + at % 4) >> at / 16 * 4 & 15) - 8;
    return static_cast<float>(code) *
           from_bf16(read<std::uint16_t>(panel + value_bytes(matrix.format) + lane * 2));
  }
}

} // namespace towpath::detail::experts
