#pragma once

#include <towpath/experts/kernels/vector_activation.hpp>

namespace towpath::detail::experts {

template <class Isa>
struct vector_loops {
  using floats = typename Isa::floats;
  using words = typename Isa::words;
  using integers = typename Isa::integers;
  using enum weight_format;

  static constexpr std::size_t lanes = sizeof(floats) / sizeof(float);
  static constexpr std::size_t line = 64;
  static constexpr std::size_t stream_ahead = 512;

  static constexpr expert_kernel kernel(unsigned version) {
    return {version, Isa::has_bf16_products, multiply,   vector_activation<Isa>::activate,
            encode,  peak_operations,        read_memory};
  }

  /// Some rows times some panels of a band.
  struct tile {
    const std::byte* weights;
    const float* scales;
    const packed_matrix* matrix;
    const std::byte* const* rows;
    float* out;
    /// With each group, it prefetches this many more bytes of each panel from `ahead`.
    const std::byte* ahead;
    std::size_t ahead_step;
  };

  /// One group of some panels.
  struct panels {
    const std::byte* first;
    std::size_t apart;

    const std::byte* of_vector(std::size_t v) const {
      return first + v * lanes / panel_outputs * apart;
    }
  };

  /// The weights of one input, for the outputs of a panel from `lane` on.
  template <weight_format Format>
  [[gnu::always_inline]] static floats weights_of(const std::byte* panel, std::size_t lane,
                                                  std::size_t first, std::size_t step,
                                                  floats scale) {
    const auto at = first * panel_outputs;
    if constexpr (Format == f32) {
      return load<floats>(panel + (at + step * panel_outputs + lane) * 4);
    } else if constexpr (Format == f16) {
      return Isa::widen_f16(panel + (at + step * panel_outputs + lane) * 2);
    } else if constexpr (Format == bf16) {
      const auto pairs = load<words>(panel + at * 2 + (step / 2 * panel_outputs + lane) * 4);
      return reinterpret_cast<floats>(step % 2 == 0 ? pairs << 16 : pairs & 0xffff0000U);
    } else if constexpr (Format == fp8) {
      return Isa::widen_fp8_by_256(panel + at + step * panel_outputs + lane) * scale;
    } else {
      return Isa::widen_fp4(load<words>(panel + at / 2 + lane * 4) >> static_cast<int>(4 * step)) *
             scale;
    }
  }

  template <weight_format Format, operand_format Operand, std::size_t Rows, std::size_t Panels>
  static void run_tile(const tile& given) {
    constexpr auto vectors = Panels * panel_outputs / lanes;
    constexpr auto panel_bytes = panel_bytes_of[static_cast<int>(Format)];
    constexpr auto operand_bytes = operand_group_bytes_of[static_cast<int>(Operand)];
    const tile job = given;
    const auto groups = job.matrix->groups;
    const auto apart = job.matrix->bands * groups * panel_bytes;
    const std::byte* rows[Rows];
    floats sums[Rows][vectors];
#pragma GCC unroll 32
    for (std::size_t row = 0; row < Rows; ++row) {
      rows[row] = job.rows[row];
#pragma GCC unroll 32
      for (std::size_t v = 0; v < vectors; ++v)
        sums[row][v] = floats{};
    }
    for (std::size_t group = 0; group < groups; ++group) {
      const panels weights{job.weights + group * panel_bytes, apart};
      for (std::size_t at = 0; Panels != band_panels && at < job.ahead_step; at += line)
        for (std::size_t panel = 0; panel < Panels; ++panel)
          prefetch(job.ahead, panel * apart + group * job.ahead_step + at);
      if constexpr (Operand == operand_format::int8)
        add_integers<Format, Rows, vectors>(sums, weights, rows, group * operand_bytes);
      else if constexpr (Operand == operand_format::bf16)
        add_pairs<Rows, vectors>(sums, weights, rows, group * operand_bytes);
      else
        add_floats<Format, Rows, vectors>(
            sums, weights, rows, group * operand_bytes,
            Format == fp8 ? job.scales + group / job.matrix->groups_per_scale * band_outputs
                          : nullptr);
    }
#pragma GCC unroll 32
    for (std::size_t row = 0; row < Rows; ++row) {
#pragma GCC unroll 32
      for (std::size_t v = 0; v < vectors; ++v)
        store(job.out + row * band_outputs + v * lanes, sums[row][v]);
    }
  }

  /// A tile of a whole band streams: it prefetches for itself, a share at each of its `steps`.
  template <std::size_t Vectors, std::size_t Bytes, std::size_t Steps>
  [[gnu::always_inline]] static void stream(panels weights, std::size_t step) {
    constexpr auto lines = (Bytes + Steps * line - 1) / (Steps * line);
    if constexpr (Vectors * lanes == band_outputs) {
#pragma GCC unroll 32
      for (std::size_t at = 0; at < lines * band_panels; ++at)
        prefetch(weights.first, at / lines * weights.apart + stream_ahead + step * Bytes / Steps +
                                    at % lines * line);
    }
  }

  template <weight_format Format, std::size_t Rows, std::size_t Vectors>
  [[gnu::always_inline]] static void add_floats(floats (&sums)[Rows][Vectors], panels weights,
                                                const std::byte* const (&rows)[Rows],
                                                std::size_t offset, const float* fp8_scales) {
    constexpr auto panel_bytes = panel_bytes_of[static_cast<int>(Format)];
    constexpr std::size_t steps = Format == mxfp4 ? 8 : 4;
    floats scales[Vectors] = {};
#pragma GCC unroll 32
    for (std::size_t v = 0; v < Vectors; ++v) {
      if constexpr (Format == fp8)
        scales[v] = load<floats>(fp8_scales + v * lanes) * 256;
      if constexpr (Format == mxfp4)
        scales[v] = reinterpret_cast<floats>(
            Isa::widen_bytes(weights.of_vector(v) + 256 + v * lanes % panel_outputs) << 23);
    }
#pragma GCC unroll 1
    for (std::size_t first = 0; first < group_inputs; first += steps) {
      stream<Vectors, panel_bytes, group_inputs / steps>(weights, first / steps);
#pragma GCC unroll 32
      for (std::size_t step = 0; step < steps; ++step) {
        floats column[Vectors];
#pragma GCC unroll 32
        for (std::size_t v = 0; v < Vectors; ++v)
          column[v] = weights_of<Format>(weights.of_vector(v), v * lanes % panel_outputs, first,
                                         step, scales[v]);
#pragma GCC unroll 32
        for (std::size_t row = 0; row < Rows; ++row) {
          const auto x = load<float>(rows[row] + offset + (first + step) * 4) - floats{};
#pragma GCC unroll 32
          for (std::size_t v = 0; v < Vectors; ++v)
            sums[row][v] = Isa::multiply_add(x, column[v], sums[row][v]);
        }
        // Keeps the compiler from hoisting loads into registers that the sums need.
        asm volatile("" ::: "memory");
      }
    }
  }

  template <std::size_t Rows, std::size_t Vectors>
  [[gnu::always_inline]] static void add_pairs(floats (&sums)[Rows][Vectors], panels weights,
                                               const std::byte* const (&rows)[Rows],
                                               std::size_t offset) {
    constexpr auto panel_bytes = panel_bytes_of[static_cast<int>(bf16)];
#pragma GCC unroll 4
    for (std::size_t pair = 0; pair < group_inputs / 2; ++pair) {
      stream<Vectors, panel_bytes, group_inputs / 2>(weights, pair);
#pragma GCC unroll 32
      for (std::size_t row = 0; row < Rows; ++row) {
        const auto x = load<std::uint32_t>(rows[row] + offset + pair * 4) + words{};
#pragma GCC unroll 32
        for (std::size_t v = 0; v < Vectors; ++v)
          sums[row][v] = Isa::add_pair_products(sums[row][v], x,
                                                load<words>(weights.of_vector(v) + pair * line));
      }
    }
  }

  /// A group's products are summed exactly, as integers, and then scaled.
  template <weight_format Format, std::size_t Rows, std::size_t Vectors>
  [[gnu::always_inline]] static void add_integers(floats (&sums)[Rows][Vectors], panels weights,
                                                  const std::byte* const (&rows)[Rows],
                                                  std::size_t offset) {
    constexpr auto panel_bytes = panel_bytes_of[static_cast<int>(Format)];
    constexpr auto value_bytes = panel_bytes - 2 * panel_outputs;
#pragma GCC unroll 32
    for (std::size_t v = 0; v < Vectors; ++v) {
      stream<Vectors, panel_bytes, Vectors>(weights, v);
      const auto* panel = weights.of_vector(v);
      const auto lane = v * lanes % panel_outputs;
      const auto scale =
          reinterpret_cast<floats>(Isa::widen_halves(panel + value_bytes + lane * 2) << 16);
      words quads[group_inputs / 4];
#pragma GCC unroll 32
      for (std::size_t quad = 0; quad < group_inputs / 4; ++quad) {
        const auto packed = load<words>(panel + quad * line % value_bytes + lane * 4);
        quads[quad] = Format == int8 ? packed : (quad < 4 ? packed : packed >> 4) & 0x0f0f0f0fU;
      }
#pragma GCC unroll 32
      for (std::size_t row = 0; row < Rows; ++row) {
        const auto& x = *reinterpret_cast<const int8_group*>(rows[row] + offset);
        const auto exact = Format == int8 ? Isa::dot_bytes(quads, x) : Isa::dot_nibbles(quads, x);
        sums[row][v] = Isa::multiply_add(__builtin_convertvector(exact, floats), scale * x.scale,
                                         sums[row][v]);
      }
      asm volatile("" ::: "memory");
    }
  }

  template <weight_format Format, operand_format Operand, std::size_t Panels, std::size_t Rows>
  static void run_rows(const tile& job, std::size_t rows) {
    if constexpr (Rows > 1)
      if (rows < Rows)
        return run_rows<Format, Operand, Panels, Rows - 1>(job, rows);
    run_tile<Format, Operand, Rows, Panels>(job);
  }

  template <weight_format Format, operand_format Operand>
  static void multiply_as(const band_job& job) {
    constexpr auto panel_bytes = panel_bytes_of[static_cast<int>(Format)];
    constexpr auto max_rows = Operand == operand_format::int8 ? 4 : Isa::tile_rows;
    const auto& matrix = *job.matrix;
    const auto band_bytes = matrix.groups * panel_bytes;
    const auto apart = matrix.bands * band_bytes;
    const auto scale_rows = (matrix.groups + matrix.groups_per_scale - 1) / matrix.groups_per_scale;
    const auto* weights = matrix.data + job.band * band_bytes;
    const auto* scales =
        Format == fp8 ? matrix.scales + job.band * scale_rows * band_outputs : nullptr;
    if (job.count <= Isa::streamed_rows)
      return run_rows<Format, Operand, band_panels, Isa::streamed_rows>(
          {weights, scales, &matrix, job.rows, job.out, nullptr, 0}, job.count);

    // The passes over some panels share the work of fetching the next.
    const auto passes = (job.count + max_rows - 1) / max_rows;
    const auto step = (panel_bytes + passes * line - 1) / (passes * line) * line;
    for (std::size_t panel = 0; panel < band_panels; panel += Isa::tile_panels) {
      const auto next = panel + Isa::tile_panels;
      const auto* ahead = next < band_panels ? weights + next * apart : weights + band_bytes;
      for (std::size_t pass = 0; pass < passes; ++pass) {
        const auto first = job.count * pass / passes;
        const auto output = panel * panel_outputs;
        const auto fetched = pass * step * matrix.groups;
        const bool fetches = fetched < band_bytes;
        run_rows<Format, Operand, Isa::tile_panels, max_rows>(
            {weights + panel * apart, Format == fp8 ? scales + output : nullptr, &matrix,
             job.rows + first, job.out + first * band_outputs + output,
             fetches ? ahead + fetched : nullptr, fetches ? step : 0},
            job.count * (pass + 1) / passes - first);
      }
    }
  }

  static void multiply(const band_job& job) {
    if constexpr (Isa::has_bf16_products)
      if (job.operand == operand_format::bf16)
        return multiply_as<bf16, operand_format::bf16>(job);
    switch (job.matrix->format) {
    case f32:
      return multiply_as<f32, operand_format::f32>(job);
    case f16:
      return multiply_as<f16, operand_format::f32>(job);
    case bf16:
      return multiply_as<bf16, operand_format::f32>(job);
    case fp8:
      return multiply_as<fp8, operand_format::f32>(job);
    case mxfp4:
      return multiply_as<mxfp4, operand_format::f32>(job);
    case int8:
      return multiply_as<int8, operand_format::int8>(job);
    case int4:
      return multiply_as<int4, operand_format::int8>(job);
    }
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
    std::int32_t sum = 0;
    for (std::size_t at = 0; at < group_inputs; ++at) {
      rounded[at] = static_cast<std::int8_t>(
          __builtin_bit_cast(std::uint32_t, values[at] * inverse + rounder));
      sum += rounded[at];
    }
    out.scale = scale;
    out.sum = sum;
    __builtin_memcpy(out.values, rounded, sizeof rounded);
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
    for (std::size_t at = 0; at + line <= apart; at += line) {
#pragma GCC unroll 32
      for (std::size_t part = 0; part < band_panels * line; part += sizeof sum)
        sum ^= load<words>(bytes + part / line * apart + at + part % line);
    }
    std::uint32_t total = 0;
    for (std::size_t lane = 0; lane < lanes; ++lane)
      total ^= sum[lane];
    return total;
  }
};

} // namespace towpath::detail::experts
