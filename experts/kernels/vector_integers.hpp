#pragma once

#include <towpath/experts/kernels/vector_decoding.hpp>

namespace towpath::detail::experts {

/// Codes times 8-bit activations. A group's products are summed exactly, as integers, and then
/// scaled. A vector's codes are decoded once and stay in registers for all rows, whose sums are in
/// memory, so one loop serves any number of rows.
template <class Isa, weight_format Format>
struct vector_integers {
  using floats = typename Isa::floats;
  using words = typename Isa::words;
  using decoder = vector_decoder<Isa, Format>;

  static constexpr std::size_t lanes = sizeof(floats) / sizeof(float);
  static constexpr std::size_t quads = group_inputs / 4;
  static constexpr std::size_t parts = decoder::parts;

  static void multiply(const band_job& job) {
    job.count == 1 ? multiply_rows<true>(job) : multiply_rows<false>(job);
  }

  template <bool Single>
  static void multiply_rows(const band_job& given) {
    const band_job job = given;
    const auto count = Single ? 1 : job.count;
    const auto groups = job.matrix->groups;
    __builtin_memset(job.out, 0, count * band_outputs * sizeof(float));
    decoder band{job};
    auto weights = panels_of<Format>(job, 0);
    for (std::size_t group = 0; group < groups; ++group, weights.first += panel_bytes_of<Format>) {
      band.advance();
#pragma GCC unroll 1
      for (std::size_t output = 0; output < band_outputs; output += lanes) {
        const auto* panel = weights.first + output / panel_outputs * weights.apart;
        constexpr auto share = panel_bytes_of<Format> * lanes / panel_outputs;
#pragma GCC unroll 16
        for (std::size_t at = 0; at < share; at += cache_line)
          prefetch(panel, stream_ahead + output % panel_outputs / lanes * share + at);
        words codes[quads];
        typename decoder::scaling by[parts];
#pragma GCC unroll 8
        for (std::size_t quad = 0; quad < quads; ++quad)
          codes[quad] = decoder::codes(panel, output, quad);
#pragma GCC unroll 2
        for (std::size_t part = 0; part < parts; ++part)
          by[part] = band.scaling_of(panel, output, part);
#pragma GCC unroll 1
        for (std::size_t row = 0; row < count; ++row) {
          auto* sum = job.out + row * band_outputs + output;
          store(sum, add_group(load<floats>(sum), codes, by,
                               reinterpret_cast<const int8_group*>(job.rows[row])[group]));
        }
      }
    }
  }

  [[gnu::always_inline]] static floats add_group(floats sum, const words (&codes)[quads],
                                                 const typename decoder::scaling (&by)[parts],
                                                 const int8_group& x) {
    // Hosts of all releases must give the same bits for these two.
    constexpr bool is_own = Format == weight_format::int8 || Format == weight_format::int4;
#pragma GCC unroll 2
    for (std::size_t part = 0; part < parts; ++part) {
      const auto first = part * quads / parts;
      auto exact = Isa::template dot<decoder::max_code, quads / parts>(codes + first, x, first);
      if constexpr (is_own)
        exact -= (decoder::max_code + 1) / 2 * x.sum;
      sum =
          Isa::multiply_add(__builtin_convertvector(exact, floats), by[part].scale * x.scale, sum);
      if constexpr (!is_own)
        sum = Isa::subtract_product((parts == 1 ? x.total : x.half_totals[part]) - floats{},
                                    by[part].offset, sum);
    }
    return sum;
  }
};

} // namespace towpath::detail::experts
