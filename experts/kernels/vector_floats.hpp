#pragma once

#include <towpath/experts/kernels/vector_decoding.hpp>

namespace towpath::detail::experts {

/// Weights times FP32 activations, or times bfloat16 ones where the processor multiplies those.
///
/// A tile is some rows times some panels, whose sums stay in registers. The fewer the rows, the
/// more panels it reads side by side, since memory serves several streams faster than one. Formats
/// that take work to decode go through a buffer if there are many rows, so that the work is done
/// once.
template <class Isa, weight_format Format, operand_format Operand = operand_format::f32>
struct vector_floats {
  using floats = typename Isa::floats;
  using words = typename Isa::words;
  using decoder = vector_decoder<Isa, Format>;

  static constexpr std::size_t lanes = sizeof(floats) / sizeof(float);
  static constexpr std::size_t quads = group_inputs / 4;
  static constexpr std::size_t panel_bytes = panel_bytes_of<Format>;
  static constexpr std::size_t operand_bytes = operand_group_bytes_of[static_cast<int>(Operand)];

  struct tile {
    /// Of its first group.
    panels weights;
    std::size_t first_group;
    std::size_t groups;
    const std::byte* const* rows;
    /// It goes on from the sums that are there, unless it begins with the matrix's first group.
    float* out;
    /// With each group, it prefetches this many more bytes of each panel from `ahead`.
    const std::byte* ahead = nullptr;
    std::size_t ahead_step = 0;
  };

  static void multiply(const band_job& job) {
    if constexpr (Format >= weight_format::fp8) {
      job.count <= Isa::decoding_rows ? multiply_decoding<Isa::decoding_rows>(job)
                                      : multiply_decoded(job);
    } else if (job.count <= Isa::band_rows) {
      multiply_streams<band_panels, Isa::band_rows>(job);
    } else if (job.count <= Isa::half_band_rows) {
      multiply_streams<band_panels / 2, Isa::half_band_rows>(job);
    } else if constexpr (Format == weight_format::f16) {
      multiply_decoded(job);
    } else {
      multiply_in_place(job);
    }
  }

  /// All rows are one tile's, so each weight is read once.
  template <std::size_t Panels, std::size_t Rows>
  static void multiply_streams(const band_job& job) {
    const auto [weights, apart] = panels_of<Format>(job, 0);
    for (std::size_t panel = 0; panel < band_panels; panel += Panels)
      run_rows<Panels, Rows>({{weights + panel * apart, apart},
                              0,
                              job.matrix->groups,
                              job.rows,
                              job.out + panel * panel_outputs},
                             job.count);
  }

  /// Decodes each weight as it is used. Four vectors take turns, so that no sum waits for itself.
  template <std::size_t Rows>
  static void multiply_decoding(const band_job& given) {
    if constexpr (Rows > 1)
      if (given.count < Rows)
        return multiply_decoding<Rows - 1>(given);
    const band_job job = given;
    const auto groups = job.matrix->groups;
    __builtin_memset(job.out, 0, Rows * band_outputs * sizeof(float));
    decoder band{job};
    auto weights = panels_of<Format>(job, 0);
    for (std::size_t group = 0; group < groups; ++group, weights.first += panel_bytes) {
      band.advance();
#pragma GCC unroll 1
      for (std::size_t output = 0; output < band_outputs; output += 4 * lanes) {
        floats sums[Rows][4];
#pragma GCC unroll 32
        for (std::size_t at = 0; at < Rows * 4; ++at)
          sums[at / 4][at % 4] =
              load<floats>(job.out + at / 4 * band_outputs + output + at % 4 * lanes);
        add_decoding(sums, band, {panel_of(weights, output / lanes), weights.apart}, output,
                     job.rows, group * operand_bytes);
#pragma GCC unroll 32
        for (std::size_t at = 0; at < Rows * 4; ++at)
          store(job.out + at / 4 * band_outputs + output + at % 4 * lanes, sums[at / 4][at % 4]);
      }
    }
  }

  template <std::size_t Rows>
  [[gnu::always_inline]] static void
  add_decoding(floats (&sums)[Rows][4], const decoder& band, panels weights, std::size_t output,
               const std::byte* const* rows, std::size_t offset) {
    floats scales[4][2];
#pragma GCC unroll 8
    for (std::size_t quad = 0; quad < quads; ++quad) {
      stream<Format, quads, 4 * lanes / panel_outputs>(weights, quad);
      if (quad % (quads / decoder::parts) == 0) {
#pragma GCC unroll 4
        for (std::size_t v = 0; v < 4; ++v) {
          const auto by = band.scaling_of(panel_of(weights, v),
                                          output / panel_outputs * panel_outputs + v * lanes,
                                          quad * decoder::parts / quads);
          scales[v][0] = by.scale;
          scales[v][1] = by.offset;
        }
        // They stay in memory, which leaves the registers to the sums.
        asm volatile("" : : "r"(scales) : "memory");
      }
      words four[4];
#pragma GCC unroll 4
      for (std::size_t v = 0; v < 4; ++v)
        four[v] = decoder::codes(panel_of(weights, v), v * lanes, quad);
#pragma GCC unroll 4
      for (std::size_t step = 0; step < 4; ++step) {
        floats x[Rows];
#pragma GCC unroll 8
        for (std::size_t row = 0; row < Rows; ++row)
          x[row] = load<float>(rows[row] + offset + (quad * 4 + step) * 4) - floats{};
#pragma GCC unroll 4
        for (std::size_t v = 0; v < 4; ++v) {
          const auto column = decoder::weights(panel_of(weights, v), v * lanes, quad, step, four[v],
                                               {scales[v][0], scales[v][1]});
#pragma GCC unroll 8
          for (std::size_t row = 0; row < Rows; ++row)
            sums[row][v] = Isa::multiply_add(x[row], column, sums[row][v]);
        }
        asm volatile("" ::: "memory");
      }
    }
  }

  /// The passes over some panels share the work of fetching the next.
  static void multiply_in_place(const band_job& job) {
    const auto [weights, apart] = panels_of<Format>(job, 0);
    const auto groups = job.matrix->groups;
    const auto passes = (job.count + Isa::tile_rows - 1) / Isa::tile_rows;
    const auto step = (panel_bytes + passes * cache_line - 1) / (passes * cache_line) * cache_line;
    for (std::size_t panel = 0; panel < band_panels; panel += Isa::tile_panels) {
      const auto next = panel + Isa::tile_panels;
      const auto* ahead = weights + (next < band_panels ? next * apart : groups * panel_bytes);
      for (std::size_t pass = 0; pass < passes; ++pass) {
        const auto first = job.count * pass / passes;
        const bool fetches = pass * step < panel_bytes;
        run_rows<Isa::tile_panels, Isa::tile_rows>(
            {{weights + panel * apart, apart},
             0,
             groups,
             job.rows + first,
             job.out + first * band_outputs + panel * panel_outputs,
             fetches ? ahead + pass * step * groups : nullptr,
             fetches ? step : 0},
            job.count * (pass + 1) / passes - first);
      }
    }
  }

  static void multiply_decoded(const band_job& job) {
    using plain = vector_floats<Isa, weight_format::f32>;
    // The buffer and the rows' inputs for it stay in the first cache.
    constexpr std::size_t max_groups = 2;
    constexpr auto group_floats = group_inputs * panel_outputs;
    alignas(cache_line) float buffer[band_panels][max_groups][group_floats];
    const auto passes = (job.count + Isa::tile_rows - 1) / Isa::tile_rows;
    decoder band{job};
    for (std::size_t begin = 0; begin < job.matrix->groups; begin += max_groups) {
      const auto left = job.matrix->groups - begin;
      const auto groups = left < max_groups ? left : max_groups;
      for (std::size_t group = 0; group < groups; ++group) {
        band.advance();
        decode(band, panels_of<Format>(job, begin + group), buffer[0][group],
               max_groups * group_floats);
      }
      for (std::size_t pass = 0, first = 0; pass < passes; ++pass) {
        const auto count = (job.count - first) / (passes - pass);
        for (std::size_t panel = 0; panel < band_panels; panel += Isa::tile_panels)
          plain::template run_rows<Isa::tile_panels, Isa::tile_rows>(
              {{reinterpret_cast<const std::byte*>(buffer[panel]), sizeof buffer[0]},
               begin,
               groups,
               job.rows + first,
               job.out + first * band_outputs + panel * panel_outputs},
              count);
        first += count;
      }
    }
  }

  /// Writes one group of the band as FP32, with its panels `apart` floats from each other.
  static void decode(const decoder& band, panels weights, float* into, std::size_t apart) {
#pragma GCC unroll 1
    for (std::size_t output = 0; output < band_outputs; output += lanes) {
      stream<Format, band_outputs / lanes>(weights, output / lanes);
      const auto* panel = weights.first + output / panel_outputs * weights.apart;
      auto* to = into + output / panel_outputs * apart + output % panel_outputs;
      typename decoder::scaling by{floats{}, floats{}};
#pragma GCC unroll 8
      for (std::size_t quad = 0; quad < quads; ++quad) {
        if (quad % (quads / decoder::parts) == 0)
          by = band.scaling_of(panel, output, quad * decoder::parts / quads);
        const auto four = decoder::codes(panel, output, quad);
#pragma GCC unroll 4
        for (std::size_t step = 0; step < 4; ++step)
          store(to + (quad * 4 + step) * panel_outputs,
                decoder::weights(panel, output, quad, step, four, by));
      }
    }
  }

  template <std::size_t Panels, std::size_t Rows>
  static void run_rows(const tile& job, std::size_t rows) {
    if constexpr (Rows > 1)
      if (rows < Rows)
        return run_rows<Panels, Rows - 1>(job, rows);
    run_tile<Rows, Panels>(job);
  }

  template <std::size_t Rows, std::size_t Panels>
  [[gnu::noinline]] static void run_tile(const tile& given) {
    constexpr auto vectors = Panels * panel_outputs / lanes;
    const tile job = given;
    const std::byte* rows[Rows];
    floats sums[Rows][vectors];
#pragma GCC unroll 32
    for (std::size_t row = 0; row < Rows; ++row) {
      rows[row] = job.rows[row] + job.first_group * operand_bytes;
#pragma GCC unroll 32
      for (std::size_t v = 0; v < vectors; ++v)
        sums[row][v] = job.first_group == 0
                           ? floats{}
                           : load<floats>(job.out + row * band_outputs + v * lanes);
    }
    for (std::size_t group = 0; group < job.groups; ++group) {
      const panels weights{job.weights.first + group * panel_bytes, job.weights.apart};
      for (std::size_t at = 0; at < job.ahead_step; at += cache_line)
        for (std::size_t panel = 0; panel < Panels; ++panel)
          prefetch(job.ahead, panel * weights.apart + group * job.ahead_step + at);
      if constexpr (Operand == operand_format::bf16)
        add_pairs(sums, weights, rows, group * operand_bytes);
      else
        add_plain(sums, weights, rows, group * operand_bytes);
    }
#pragma GCC unroll 32
    for (std::size_t row = 0; row < Rows; ++row) {
#pragma GCC unroll 32
      for (std::size_t v = 0; v < vectors; ++v)
        store(job.out + row * band_outputs + v * lanes, sums[row][v]);
    }
  }

  static const std::byte* panel_of(panels weights, std::size_t vector) {
    return weights.first + vector * lanes / panel_outputs * weights.apart;
  }

  template <std::size_t Rows, std::size_t Vectors>
  [[gnu::always_inline]] static void add_plain(floats (&sums)[Rows][Vectors], panels weights,
                                               const std::byte* const (&rows)[Rows],
                                               std::size_t offset) {
#pragma GCC unroll 1
    for (std::size_t quad = 0; quad < quads; ++quad) {
      constexpr auto panel_count = Vectors * lanes / panel_outputs;
      if constexpr (panel_count > Isa::tile_panels && (Rows > 1 || Isa::prefetches_for_one_row))
        stream<Format, quads, panel_count>(weights, quad);
#pragma GCC unroll 4
      for (std::size_t step = 0; step < 4; ++step) {
        // Whichever of the two are fewer are all held, and the others are loaded one by one.
        constexpr auto held_count = Rows < Vectors ? Rows : Vectors;
        const auto x = [&](std::size_t row) {
          return load<float>(rows[row] + offset + (quad * 4 + step) * 4) - floats{};
        };
        const auto column = [&](std::size_t v) {
          return decoder::column(panel_of(weights, v), v * lanes, quad, step);
        };
        floats held[held_count];
#pragma GCC unroll 32
        for (std::size_t at = 0; at < held_count; ++at)
          held[at] = Rows < Vectors ? x(at) : column(at);
#pragma GCC unroll 32
        for (std::size_t other = 0; other < Rows * Vectors / held_count; ++other) {
          const auto loaded = Rows < Vectors ? column(other) : x(other);
#pragma GCC unroll 32
          for (std::size_t at = 0; at < held_count; ++at) {
            auto& sum = Rows < Vectors ? sums[at][other] : sums[other][at];
            sum = Isa::multiply_add(held[at], loaded, sum);
          }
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
#pragma GCC unroll 4
    for (std::size_t pair = 0; pair < group_inputs / 2; ++pair) {
      if constexpr (Vectors * lanes == band_outputs)
        stream<Format, group_inputs / 2>(weights, pair);
#pragma GCC unroll 32
      for (std::size_t row = 0; row < Rows; ++row) {
        const auto x = load<std::uint32_t>(rows[row] + offset + pair * 4) + words{};
#pragma GCC unroll 32
        for (std::size_t v = 0; v < Vectors; ++v)
          sums[row][v] = Isa::add_pair_products(
              sums[row][v], x, load<words>(panel_of(weights, v) + pair * cache_line));
      }
    }
  }
};

} // namespace towpath::detail::experts
