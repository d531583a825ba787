#pragma once

#include <towpath/experts/kernels/vector_basics.hpp>

namespace towpath::detail::experts {

/// Takes the weights of one band out of their format, a vector of outputs at a time. `panel` is one
/// group of a panel, and `output` the vector's first output within the band.
template <class Isa, weight_format Format>
class vector_decoder {
public:
  using floats = typename Isa::floats;
  using words = typename Isa::words;
  using integers = typename Isa::integers;
  using enum weight_format;

  static constexpr auto facts = facts_of[static_cast<int>(Format)];
  static constexpr bool has_codes = Format >= mxfp4;
  static constexpr bool is_fp4 = Format == mxfp4 || Format == nvfp4 || Format == gguf_mxfp4;
  /// The code in the middle of their range. FP4's values are doubled and raised by 12 to be codes.
  static constexpr int centre = is_fp4 ? 12 : has_codes ? 1 << (facts.bits - 1) % 8 : 0;
  /// Otherwise the centre stands for zero.
  static constexpr bool has_offsets = Format >= q8 && Format <= q5_k;
  /// How many scales a group has.
  static constexpr std::size_t parts = Format == q6_k || Format == nvfp4 ? 2 : 1;

  struct scaling {
    floats scale;
    floats offset;
  };

  explicit vector_decoder(const band_job& job) : matrix_(*job.matrix) {
    if constexpr (facts.has_outer_scales) {
      const auto records =
          (matrix_.groups + matrix_.groups_per_scale - 1) / matrix_.groups_per_scale;
      record_ = matrix_.scales + job.band * records * matrix_.scale_record_bytes;
    }
  }

  /// Moves on to the next group, or to the first.
  [[gnu::always_inline]] void advance() {
    if constexpr (facts.has_outer_scales)
      if (groups_left_-- == 0)
        read_record();
  }

  /// Those of the inputs from `4 * quad` on, a byte each.
  [[gnu::always_inline]] static words codes(const std::byte* panel, std::size_t output,
                                            std::size_t quad) {
    const auto line = [&](std::size_t number) {
      return load<words>(panel + number * cache_line + output % panel_outputs * 4);
    };
    if constexpr (!has_codes) {
      return words{};
    } else if constexpr (facts.bits == 8) {
      return line(quad);
    } else {
      const auto nibbles = (quad < 4 ? line(quad) : line(quad - 4) >> 4) & 0x0f0f0f0fU;
      const auto to_bit_4 = [](words bits, std::size_t from) {
        return from < 4 ? bits << static_cast<int>(4 - from) : bits >> static_cast<int>(from - 4);
      };
      if constexpr (Format == q5_k)
        return nibbles | (to_bit_4(line(4), quad) & 0x10101010U);
      else if constexpr (Format == q6_k)
        return nibbles | (to_bit_4(line(4 + quad / 4), quad % 4 * 2) & 0x30303030U);
      else if constexpr (is_fp4)
        return Isa::look_up(fp4_codes, nibbles);
      else
        return nibbles;
    }
  }

  [[gnu::always_inline]] scaling scaling_of(const std::byte* panel, std::size_t output,
                                            std::size_t part) const {
    const auto* inner = panel + facts.panel_bytes - facts.inner_scales * panel_outputs;
    const auto lane = output % panel_outputs;
    const auto bytes = [&](std::size_t plane) {
      return Isa::widen_bytes(inner + plane * panel_outputs + lane);
    };
    const auto around = [](floats scale) { return scaling{scale, scale * float{centre}}; };
    if constexpr (Format == int8 || Format == int4)
      return around(reinterpret_cast<floats>(Isa::widen_halves(inner + lane * 2) << 16));
    else if constexpr (Format == mxfp4 || Format == gguf_mxfp4)
      return around(reinterpret_cast<floats>(bytes(0) << 23) * 0.5F);
    else if constexpr (Format == nvfp4)
      return around(Isa::widen_fp8_by_256(inner + part * panel_outputs + lane) *
                    load<floats>(scales_ + output));
    else if constexpr (Format == q6_k)
      return around(to_floats(bytes(part) - 128) * load<floats>(scales_ + output));
    else if constexpr (Format == q4_k || Format == q5_k)
      return {to_floats(bytes(0)) * load<floats>(scales_ + output),
              to_floats(bytes(1)) * load<floats>(offsets_ + output)};
    else if constexpr (facts.has_outer_scales)
      return {load<floats>(scales_ + output), load<floats>(offsets_ + output)};
    else
      return {floats{}, floats{}};
  }

  /// The values of input `4 * quad + step`, in a format that has no codes.
  [[gnu::always_inline]] static floats column(const std::byte* panel, std::size_t output,
                                              std::size_t quad, std::size_t step) {
    const auto lane = output % panel_outputs;
    const auto at = (quad * 4 + step) * panel_outputs + lane;
    if constexpr (Format == f32) {
      return load<floats>(panel + at * 4);
    } else if constexpr (Format == f16) {
      return Isa::widen_f16(panel + at * 2);
    } else if constexpr (Format == bf16) {
      const auto pairs = load<words>(panel + ((quad * 2 + step / 2) * panel_outputs + lane) * 4);
      return reinterpret_cast<floats>(step % 2 == 0 ? pairs << 16 : pairs & 0xffff0000U);
    } else {
      return Isa::widen_fp8_by_256(panel + at);
    }
  }

  /// The weights of input `4 * quad + step`. `four` is what `codes` gives, if the format has any.
  [[gnu::always_inline]] static floats weights(const std::byte* panel, std::size_t output,
                                               std::size_t quad, std::size_t step, words four,
                                               const scaling& by) {
    if constexpr (has_codes)
      return Isa::multiply_subtract(to_floats(Isa::byte_of(four, step)), by.scale, by.offset);
    else if constexpr (Format == fp8)
      return column(panel, output, quad, step) * by.scale;
    else
      return column(panel, output, quad, step);
  }

  [[gnu::always_inline]] static floats to_floats(words numbers) {
    return __builtin_convertvector(reinterpret_cast<integers>(numbers), floats);
  }

private:
  static constexpr std::uint8_t fp4_codes[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                               12, 11, 10, 9,  8,  6,  4,  0};

  [[gnu::always_inline]] void read_record() {
    constexpr auto lanes = sizeof(floats) / sizeof(float);
    const auto format = matrix_.scale_format;
    const auto* offsets = record_ + band_outputs * (format == f32 ? 4 : 2);
    for (std::size_t at = 0; at < matrix_.scale_record_bytes; at += cache_line)
      prefetch(record_, stream_ahead + at);
#pragma GCC unroll 8
    for (std::size_t at = 0; at < band_outputs; at += lanes) {
      const auto scale = format == f16 ? Isa::widen_f16(record_ + at * 2)
                         : format == f32
                             ? load<floats>(record_ + at * 4)
                             : reinterpret_cast<floats>(Isa::widen_halves(record_ + at * 2) << 16);
      // These make up for `widen_fp8_by_256`, and for FP4's doubling.
      store(scales_ + at, Format == fp8 ? scale * 256 : Format == nvfp4 ? scale * 128 : scale);
      if constexpr (Format == q4_k || Format == q5_k)
        store(offsets_ + at, Isa::widen_f16(offsets + at * 2));
      if constexpr (Format == q8 || Format == q4)
        store(offsets_ + at, matrix_.has_zero_points
                                 ? scale * to_floats(Isa::widen_bytes(offsets + at))
                                 : scale * float{centre});
    }
    record_ += matrix_.scale_record_bytes;
    groups_left_ = matrix_.groups_per_scale - 1;
  }

  alignas(cache_line) float scales_[band_outputs] = {};
  alignas(cache_line) float offsets_[band_outputs] = {};
  const packed_matrix& matrix_;
  const std::byte* record_ = nullptr;
  std::size_t groups_left_ = 0;
};

} // namespace towpath::detail::experts
