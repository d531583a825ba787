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

std::byte* panel_of(const packed_matrix& matrix, std::size_t output, std::size_t group) {
  const auto stream = output % band_outputs / panel_outputs;
  const auto panel = (stream * matrix.bands + output / band_outputs) * matrix.groups + group;
  return matrix.data + panel * facts(matrix.format).panel_bytes;
}

bool has_minima(weight_format format) {
  return format == q4_k || format == q5_k;
}

/// Where an output has the scale, and the zero point or offset, that are apart from a group.
std::pair<std::byte*, std::byte*> outer_scales_of(const packed_matrix& matrix, std::size_t output,
                                                  std::size_t group) {
  const auto number = output / band_outputs * divide_up(matrix.groups, matrix.groups_per_scale) +
                      group / matrix.groups_per_scale;
  auto* record = matrix.scales + number * matrix.scale_record_bytes;
  const auto size = size_of(dtype_of(matrix.scale_format));
  const auto lane = output % band_outputs;
  return {record + lane * size,
          record + band_outputs * size + lane * (has_minima(matrix.format) ? 2 : 1)};
}

/// Where an output has one of a group's own bytes of scales.
std::byte* inner_scale_of(std::byte* panel, weight_format format, std::size_t output,
                          std::size_t number) {
  const auto lane = output % panel_outputs;
  return panel + facts(format).panel_bytes - facts(format).inner_scales * panel_outputs +
         (format == int8 || format == int4 ? lane * 2 + number : number * panel_outputs + lane);
}

/// A quad is four inputs, whose codes have a byte each of one word. This calls `visit` with the
/// line of the panel, the mask within a byte and the shift of each part of the quad's codes, and
/// with that part's place in a code.
template <class Visit>
void each_part(std::size_t bits, std::size_t quad, Visit visit) {
  if (bits == 8)
    return visit(quad, 0xffU, 0, 0);
  visit(quad % 4, 0x0fU, quad / 4 * 4, 0);
  if (const auto more = bits - 4; more != 0)
    visit(4 + quad * more / 8, (1U << more) - 1, quad * more % 8, 4);
}

void pack_codes(const packed_matrix& matrix, std::size_t output, std::size_t group,
                const std::array<std::uint8_t, group_inputs>& codes,
                const std::array<std::uint8_t, 2>& inner) {
  const auto bits = facts(matrix.format).bits;
  const auto quads = std::bit_cast<std::array<std::uint32_t, group_inputs / 4>>(codes);
  std::array<std::uint32_t, quads.size()> lines{};
  for (std::size_t quad = 0; quad < quads.size(); ++quad)
    each_part(bits, quad,
              [&](std::size_t line, std::uint32_t mask, std::size_t shift, unsigned place) {
                lines[line] |= (quads[quad] >> place & mask * 0x01010101U) << shift;
              });
  auto* panel = panel_of(matrix, output, group);
  for (std::size_t line = 0; line < bits; ++line)
    std::memcpy(panel + (line * panel_outputs + output % panel_outputs) * 4, &lines[line], 4);
  for (std::size_t at = 0; at < facts(matrix.format).inner_scales; ++at)
    *inner_scale_of(panel, matrix.format, output, at) = std::byte{inner.at(at)};
}

void pack_outer_scales(const packed_matrix& matrix, std::size_t output, const source_row& row) {
  for (std::size_t group = 0; group < matrix.groups; group += row.groups_per_scale) {
    const auto by = row.scaling_of(group);
    const auto [scale, offset] = outer_scales_of(matrix, output, group);
    narrow({&by.scale, 1}, dtype_of(matrix.scale_format), scale);
    if (has_minima(matrix.format))
      narrow({&by.offset, 1}, dtype::f16, offset);
    else if (matrix.has_zero_points)
      *offset = static_cast<std::byte>(by.offset);
  }
}

group_scaling scaling_of(const packed_matrix& matrix, std::size_t output, std::size_t group) {
  group_scaling by{.offset = matrix.format == q8 ? 128.0F : 8.0F};
  for (std::size_t at = 0; at < facts(matrix.format).inner_scales; ++at)
    by.inner.at(at) = read<std::uint8_t>(
        inner_scale_of(panel_of(matrix, output, group), matrix.format, output, at));
  if (!facts(matrix.format).has_outer_scales)
    return by;
  const auto [scale, offset] = outer_scales_of(matrix, output, group);
  widen(scale, dtype_of(matrix.scale_format), {&by.scale, 1});
  if (has_minima(matrix.format))
    by.offset = from_f16(read<std::uint16_t>(offset));
  else if (matrix.has_zero_points)
    by.offset = read<std::uint8_t>(offset);
  return by;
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
    pack_codes(matrix, output, group, codes, std::bit_cast<std::array<std::uint8_t, 2>>(scale));
  }
}

} // namespace

packed_matrix matrix_of(const matrix_format& format, std::size_t outputs, std::size_t inputs) {
  packed_matrix matrix{format, divide_up(outputs, band_outputs), divide_up(inputs, group_inputs)};
  const std::size_t offset = has_minima(format.format) ? 2 : format.has_zero_points ? 1 : 0;
  if (facts(format.format).has_outer_scales)
    matrix.scale_record_bytes = band_outputs * (size_of(dtype_of(format.scale_format)) + offset);
  return matrix;
}

std::size_t data_bytes(const packed_matrix& matrix) {
  return matrix.bands * matrix.groups * band_panels * facts(matrix.format).panel_bytes;
}

std::size_t scale_bytes(const packed_matrix& matrix) {
  return matrix.bands * divide_up(matrix.groups, matrix.groups_per_scale) *
         matrix.scale_record_bytes;
}

void pack_row(const packed_matrix& matrix, std::size_t output, const source_row& row) {
  if (facts(matrix.format).has_outer_scales)
    pack_outer_scales(matrix, output, row);
  switch (matrix.format) {
  case f32:
    return deal<4>(matrix, output, {row.values, row.inputs * 4}, group_inputs);
  case f16:
    return deal<2>(matrix, output, {row.values, row.inputs * 2}, group_inputs);
  case bf16:
    return deal<4>(matrix, output, {row.values, row.inputs * 2}, group_inputs / 2);
  case fp8:
    return deal<1>(matrix, output, {row.values, row.inputs}, group_inputs);
  case int8:
  case int4:
    return quantise(matrix, output, row);
  default:
    for (std::size_t group = 0; group < matrix.groups; ++group) {
      const auto first = group * group_inputs;
      std::array<std::uint8_t, group_inputs> codes{};
      std::memcpy(codes.data(), row.values + first, std::min(group_inputs, row.inputs - first));
      pack_codes(matrix, output, group, codes, row.scaling_of(group).inner);
    }
    // The places after the last input take the zeros that pad the activations.
    for (std::uint32_t at = 0; matrix.reordered && output == 0 && at < matrix.groups * group_inputs;
         ++at)
      matrix.order[at] = at < row.inputs ? row.order[at] : at;
  }
}

float weight_at(const packed_matrix& matrix, std::size_t output, std::size_t input) {
  const auto group = input / group_inputs;
  const auto* panel = panel_of(matrix, output, group);
  const auto at = input % group_inputs;
  const auto unit = [&](std::size_t line, std::size_t bytes) {
    return panel + (line * panel_outputs + output % panel_outputs) * bytes;
  };
  switch (matrix.format) {
  case f32:
    return read<float>(unit(at, 4));
  case f16:
    return from_f16(read<std::uint16_t>(unit(at, 2)));
  case bf16:
    return from_bf16(read<std::uint16_t>(unit(at / 2, 4) + at % 2 * 2));
  case fp8:
    return from_f8_e4m3(read<std::uint8_t>(unit(at, 1))) * scaling_of(matrix, output, group).scale;
  default:
    std::uint8_t code = 0;
    each_part(facts(matrix.format).bits, at / 4,
              [&](std::size_t line, std::uint32_t mask, std::size_t shift, unsigned place) {
                code |= static_cast<std::uint8_t>(
                    (read<std::uint8_t>(unit(line, 4) + at % 4) >> shift & mask) << place);
              });
    float weight = 0;
    widen_codes(matrix.format, scaling_of(matrix, output, group), &code, at, {&weight, 1});
    return weight;
  }
}

} // namespace towpath::detail::experts
