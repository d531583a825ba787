#pragma once

#include <towpath/experts/kernels/vector_decoding.hpp>

namespace towpath::detail::experts {

/// Codes times 8-bit activations. A group's products are summed exactly, as integers in registers,
/// and then scaled and added to sums in memory. So the band is read once, in order, for any number
/// of rows.
template <class Isa, weight_format Format>
struct vector_integers {
  using floats = typename Isa::floats;
  using words = typename Isa::words;
  using decoder = vector_decoder<Isa, Format>;
  using scaling = typename decoder::scaling;

  static constexpr std::size_t lanes = sizeof(floats) / sizeof(float);
  static constexpr std::size_t quads = group_inputs / 4;
  static constexpr std::size_t parts = decoder::parts;
  static constexpr std::size_t tile_rows = 4;
  /// Its prefetches come in bursts, so they need a longer lead than those of floats.
  static constexpr std::size_t ahead = 2 * stream_ahead;
  /// What is taken off the codes, so that their sums fit 16 bits. Nibbles need that only if they
  /// have no offset to do it.
  static constexpr int centre =
      decoder::has_offsets && decoder::facts.bits == 4 ? 0 : decoder::centre;

  static void multiply(const band_job& job) {
    __builtin_memset(job.out, 0, job.count * band_outputs * sizeof(float));
    switch (job.count) {
    case 1:
      return multiply_rows<1, 4>(job);
    case 2:
      return multiply_rows<2, 2>(job);
    case 3:
      return multiply_rows<3, 2>(job);
    default:
      return multiply_rows<0, 2>(job);
    }
  }

  /// With a number of `Rows`, it is one tile's, whose codes are decoded as they are used.
  template <std::size_t Rows, std::size_t Vectors>
  static void multiply_rows(const band_job& given) {
    const band_job job = given;
    const auto groups = job.matrix->groups;
    decoder band{job};
    auto weights = panels_of<Format>(job, 0);
    for (std::size_t group = 0; group < groups; ++group, weights.first += panel_bytes_of<Format>) {
      band.advance();
#pragma GCC unroll 1
      for (std::size_t output = 0; output < band_outputs; output += Vectors * lanes) {
        const panels own{weights.first + output / panel_outputs * weights.apart, weights.apart};
#pragma GCC unroll 16
        for (std::size_t at = 0; at < panel_bytes_of<Format>; at += cache_line)
          for (std::size_t panel = 0; panel < Vectors * lanes / panel_outputs; ++panel)
            prefetch(own.first, panel * own.apart + ahead + at);
        const auto panel = [own](std::size_t v) {
          return own.first + v * lanes / panel_outputs * own.apart;
        };
        const auto codes = [&](std::size_t v, std::size_t quad) {
          return decoder::codes(panel(v), v * lanes, quad);
        };
        const auto scales = [&](std::size_t v, std::size_t part) {
          auto by =
              band.scaling_of(panel(v), output / panel_outputs * panel_outputs + v * lanes, part);
          if constexpr (decoder::has_offsets && centre != 0)
            by.offset -= by.scale * float{centre};
          return by;
        };
        if constexpr (Rows != 0)
          add_tile<Rows, Vectors>(job.rows, group, job.out + output, codes, scales);
        else
          add_tiles<Vectors>(job, group, output, codes, scales);
      }
    }
  }

  template <std::size_t Vectors, class Codes, class Scales>
  [[gnu::always_inline]] static void add_tiles(const band_job& job, std::size_t group,
                                               std::size_t output, Codes codes, Scales scales) {
    words all_codes[quads][Vectors];
    floats all_scales[parts][Vectors][2];
#pragma GCC unroll 32
    for (std::size_t at = 0; at < quads * Vectors; ++at)
      all_codes[at % quads][at / quads] = codes(at / quads, at % quads);
#pragma GCC unroll 32
    for (std::size_t at = 0; at < parts * Vectors; ++at) {
      const auto by = scales(at / parts, at % parts);
      all_scales[at % parts][at / parts][0] = by.scale;
      all_scales[at % parts][at / parts][1] = by.offset;
    }
    // They stay in memory, which leaves the registers to the sums.
    asm volatile("" : : "r"(all_codes), "r"(all_scales) : "memory");
    std::size_t row = 0;
    const auto add = [&]<std::size_t Rows>() __attribute__((always_inline)) {
      add_tile<Rows, Vectors>(
          job.rows + row, group, job.out + row * band_outputs + output,
          [&](std::size_t v, std::size_t quad) { return all_codes[quad][v]; },
          [&](std::size_t v, std::size_t part) {
            return scaling{all_scales[part][v][0], all_scales[part][v][1]};
          });
      row += Rows;
    };
    while (row + tile_rows <= job.count)
      add.template operator()<tile_rows>();
    if (row + 2 <= job.count)
      add.template operator()<2>();
    if (row != job.count)
      add.template operator()<1>();
  }

  template <std::size_t Rows, std::size_t Vectors, class Codes, class Scales>
  [[gnu::always_inline]] static void add_tile(const std::byte* const* rows, std::size_t group,
                                              float* out, Codes codes, Scales scales) {
    const int8_group* x[Rows];
#pragma GCC unroll 8
    for (std::size_t row = 0; row < Rows; ++row)
      x[row] = reinterpret_cast<const int8_group*>(rows[row]) + group;
#pragma GCC unroll 2
    for (std::size_t part = 0; part < parts; ++part) {
      words exact[Rows][Vectors];
#pragma GCC unroll 32
      for (std::size_t at = 0; at < Rows * Vectors; ++at)
        exact[at / Vectors][at % Vectors] =
            Isa::template begin_dot<centre>(x[at / Vectors]->sums[parts == 1 ? 2 : part]);
#pragma GCC unroll 8
      for (auto quad = part * quads / parts; quad < (part + 1) * quads / parts; ++quad) {
        words column[Vectors];
#pragma GCC unroll 8
        for (std::size_t v = 0; v < Vectors; ++v)
          column[v] = codes(v, quad);
#pragma GCC unroll 8
        for (std::size_t row = 0; row < Rows; ++row) {
          const auto four = Isa::spread(x[row]->values + 4 * quad);
#pragma GCC unroll 8
          for (std::size_t v = 0; v < Vectors; ++v)
            exact[row][v] = Isa::template add_dot<centre>(exact[row][v], column[v], four);
        }
        // Keeps the compiler from hoisting loads into registers that the sums need.
        asm volatile("" ::: "memory");
      }
#pragma GCC unroll 8
      for (std::size_t v = 0; v < Vectors; ++v) {
        const auto by = scales(v, part);
#pragma GCC unroll 8
        for (std::size_t row = 0; row < Rows; ++row) {
          auto* to = out + row * band_outputs + v * lanes;
          auto sum = load<floats>(to);
          if constexpr (decoder::has_offsets)
            sum = Isa::subtract_product(x[row]->total - floats{}, by.offset, sum);
          store(to,
                Isa::multiply_add(decoder::to_floats(Isa::template end_dot<centre>(exact[row][v])),
                                  by.scale * x[row]->scale, sum));
        }
      }
    }
  }
};

} // namespace towpath::detail::experts
