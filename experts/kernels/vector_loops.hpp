#pragma once

#include <towpath/experts/kernels/vector_activation.hpp>
#include <towpath/experts/kernels/vector_floats.hpp>
#include <towpath/experts/kernels/vector_integers.hpp>

namespace towpath::detail::experts {

/// An `expert_kernel` for one instruction set.
template <class Isa>
struct vector_loops {
  using floats = typename Isa::floats;
  using words = typename Isa::words;
  using enum weight_format;

  static constexpr std::size_t lanes = sizeof(floats) / sizeof(float);

  static constexpr expert_kernel kernel(unsigned version) {
    return {version, Isa::has_bf16_products, multiply<>, vector_activation<Isa>::activate,
            encode,  peak_operations,        read_memory};
  }

  template <weight_format Format = f32>
  static void multiply(const band_job& job) {
    if constexpr (Format != gguf_mxfp4)
      if (job.matrix->format != Format)
        return multiply<static_cast<weight_format>(static_cast<int>(Format) + 1)>(job);
    if constexpr (Format == bf16 && Isa::has_bf16_products)
      if (job.operand == operand_format::bf16)
        return vector_floats<Isa, bf16, operand_format::bf16>::multiply(job);
    if constexpr (Format >= int8)
      if (job.operand == operand_format::int8)
        return vector_integers<Isa, Format>::multiply(job);
    if constexpr (Format != int8 && Format != int4)
      vector_floats<Isa, Format == gguf_mxfp4 ? mxfp4 : Format>::multiply(job);
  }

  static void encode_integers(const float* values, int8_group& out) {
    // By their bits, in which a NaN is the largest and so reaches the scale.
    std::uint32_t largest = 0;
    for (std::size_t at = 0; at < group_inputs; ++at) {
      const auto bits = load<std::uint32_t>(values + at) & 0x7fffffffU;
      largest = bits > largest ? bits : largest;
    }
    const auto scale = load<float>(&largest) / 127;
    const auto inverse = scale > 1e-36F ? 1 / scale : 0;
    std::int8_t rounded[group_inputs];
    for (std::size_t at = 0; at < group_inputs; ++at)
      rounded[at] = static_cast<std::int8_t>(
          __builtin_bit_cast(std::uint32_t, values[at] * inverse + rounder));
    __builtin_memcpy(out.values, rounded, sizeof rounded);
    out.scale = scale;
    for (std::size_t pair = 0; pair < 2; ++pair) {
      int halves[2] = {};
      for (auto at = 2 * pair; at < group_inputs; at += 4)
        halves[at / (group_inputs / 2)] += rounded[at] + rounded[at + 1];
      out.sums[0][pair] = static_cast<std::int16_t>(halves[0]);
      out.sums[1][pair] = static_cast<std::int16_t>(halves[1]);
      out.sums[2][pair] = static_cast<std::int16_t>(halves[0] + halves[1]);
    }
    out.total = scale * static_cast<float>(out.sums[2][0] + out.sums[2][1]);
  }

  static void encode(const float* values, std::size_t groups, operand_format format,
                     std::byte* out) {
    if (format == operand_format::f32)
      __builtin_memcpy(out, values, groups * group_inputs * sizeof(float));
    for (std::size_t group = 0; format == operand_format::int8 && group < groups; ++group)
      encode_integers(values + group * group_inputs, reinterpret_cast<int8_group*>(out)[group]);
    if constexpr (Isa::has_bf16_products)
      for (std::size_t at = 0; format == operand_format::bf16 && at < groups * group_inputs;
           at += lanes)
        store(out + 2 * at, Isa::narrow_bf16(load<floats>(values + at)));
  }

  static double peak_operations(std::size_t rounds) {
    constexpr std::size_t chains = 12;
    floats sums[chains] = {};
    floats x = {};
    asm volatile("" : "+v"(x));
    for (std::size_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 32
      for (auto& sum : sums) {
        if constexpr (Isa::has_bf16_products)
          sum = Isa::add_pair_products(sum, reinterpret_cast<words>(x), reinterpret_cast<words>(x));
        else
          sum = Isa::multiply_add(x, x, sum);
        asm volatile("" : "+v"(sum));
      }
    }
    return static_cast<double>(rounds * chains * lanes * (Isa::has_bf16_products ? 4 : 2));
  }

  static std::uint32_t read_memory(const std::byte* bytes, std::size_t size) {
    words sum = {};
    const auto apart = size / band_panels;
    for (std::size_t at = 0; at + cache_line <= apart; at += cache_line) {
#pragma GCC unroll 32
      for (std::size_t part = 0; part < band_panels * cache_line; part += sizeof sum)
        sum ^= load<words>(bytes + part / cache_line * apart + at + part % cache_line);
    }
    std::uint32_t total = 0;
    for (std::size_t lane = 0; lane < lanes; ++lane)
      total ^= sum[lane];
    return total;
  }
};

} // namespace towpath::detail::experts
