#pragma once

#include <towpath/core/activation.hpp>
#include <towpath/core/gpu/machine.hpp>

#include <cmath>

// The kernels of an expert, beside its matrix products. Matrices are row-major.
namespace towpath::gpu {

TOWPATH_KERNEL inline float widen_bf16(std::uint64_t bits) {
  const auto word = static_cast<std::uint32_t>(bits << 16U);
  float value = 0;
  std::memcpy(&value, &word, sizeof value);
  return value;
}

/// Rounds to the nearest, and to even on a tie.
TOWPATH_KERNEL inline std::uint16_t narrow_bf16(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<std::uint16_t>(
      (is_nan ? bits | 0x400000U : bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U);
}

template <class Machine>
TOWPATH_KERNEL void store_float(address array, std::uint64_t index, float value, bool as_bf16) {
  if (as_bf16)
    store<Machine>(array, index, narrow_bf16(value));
  else
    store<Machine>(array, index, value);
}

/// A matrix of results, one for each lane of a warp.
struct lane_grid {
  std::uint64_t rows;
  std::uint32_t columns;

  std::uint64_t items() const { return (rows * columns + warp_lanes - 1) / warp_lanes; }

  template <class Machine, class Work>
  TOWPATH_KERNEL void visit(std::uint64_t item, Work work) const {
    Machine::each_lane([&](std::uint32_t lane) {
      if (const auto at = item * warp_lanes + lane; at < rows * columns)
        work(at / columns, at % columns);
    });
  }
};

/// Multiplies each row by a matrix of its own, so that one launch streams the weights of all
/// experts that have too few rows for the tensor cores.
struct streaming_job {
  static constexpr const char* kernel = "stream_rows";
  static constexpr std::uint32_t max_warps = 16384;

  /// For each row, the address of bfloat16 [outputs][inputs].
  address matrices;
  /// bfloat16 [rows][inputs], with inputs a multiple of 8
  address in;
  /// float [rows][outputs]
  address out;
  std::uint32_t rows;
  std::uint32_t inputs;
  std::uint32_t outputs;

  std::uint64_t items() const { return std::uint64_t{rows} * outputs; }

  struct dot_product {
    float words[1];
  };

  template <class Machine>
  TOWPATH_KERNEL void run(std::uint64_t item) const {
    const auto row = item / outputs;
    const auto weights = load<Machine, address>(matrices, row) + item % outputs * inputs * 2;
    const auto total = Machine::sum_of_lanes([&](std::uint32_t lane) {
      float sum = 0;
      for (auto at = lane; at < inputs / 8; at += warp_lanes) {
        const auto left = load<Machine, two_words>(weights, at);
        const auto right = load<Machine, two_words>(in + row * inputs * 2, at);
        TOWPATH_UNROLL
        for (unsigned bit = 0; bit < 64; bit += 16) {
          sum = fmaf(widen_bf16(left.first >> bit), widen_bf16(right.first >> bit), sum);
          sum = fmaf(widen_bf16(left.second >> bit), widen_bf16(right.second >> bit), sum);
        }
      }
      return dot_product{{sum}};
    });
    if (Machine::leads())
      store<Machine>(out, item, total.words[0]);
  }
};

/// A product's results: float [rows][width], and for each row the address of its biases, or zero.
struct biased_rows {
  address values;
  address biases;
  std::uint32_t width;

  template <class Machine>
  TOWPATH_KERNEL float at(std::uint64_t row, std::uint64_t column) const {
    const auto bias = load<Machine, address>(biases, row);
    return load<Machine, float>(values, row * width + column) +
           (bias != 0 ? load<Machine, float>(bias, column) : 0.0F);
  }
};

/// Bias, clamp, activation, product and rounding in one pass. A row has its gates, if there are
/// any, and then its ups.
struct activation_job {
  static constexpr const char* kernel = "activate";
  static constexpr std::uint32_t max_warps = 8192;

  lane_grid grid;
  biased_rows in;
  /// bfloat16
  address out;
  detail::activation how;

  std::uint64_t items() const { return grid.items(); }

  // These compare, since fminf and fmaxf would drop a NaN.
  TOWPATH_KERNEL float capped(float x) const { return x > how.limit ? how.limit : x; }
  TOWPATH_KERNEL static float positive(float x) { return x < 0 ? 0 : x; }

  TOWPATH_KERNEL static float softcap(float x, float cap) { return cap * tanhf(x / cap); }

  TOWPATH_KERNEL float apply(float x) const {
    switch (how.function) {
    case detail::nonlinearity::swish:
      break;
    case detail::nonlinearity::gelu_tanh:
      return x / (1 + expf(-x * (detail::gelu_linear + detail::gelu_cubic * x * x)));
    case detail::nonlinearity::relu:
      return positive(x);
    case detail::nonlinearity::relu_squared:
      return positive(x) * positive(x);
    case detail::nonlinearity::softcapped_swish:
      return softcap(x, how.gate_cap) / (1 + expf(-x));
    }
    return x / (1 + expf(-how.alpha * x));
  }

  TOWPATH_KERNEL float gated(float gate, float up) const {
    up = -capped(-capped(up));
    if (how.function == detail::nonlinearity::softcapped_swish)
      up = softcap(up, how.up_cap);
    return (up + how.up_offset) * (how.limit_after ? capped(apply(gate)) : apply(capped(gate)));
  }

  template <class Machine>
  TOWPATH_KERNEL void run(std::uint64_t item) const {
    grid.visit<Machine>(item, [&](std::uint64_t row, std::uint64_t column) {
      const auto first = in.at<Machine>(row, column);
      store<Machine>(out, row * grid.columns + column,
                     narrow_bf16(how.gated
                                     ? gated(first, in.at<Machine>(row, grid.columns + column))
                                     : apply(first)));
    });
  }
};

/// Adds the bias to an expert's rows, and rounds them.
struct rounding_job {
  static constexpr const char* kernel = "round_rows";
  static constexpr std::uint32_t max_warps = 8192;

  lane_grid grid;
  biased_rows in;
  address out;
  bool out_is_bf16;

  std::uint64_t items() const { return grid.items(); }

  template <class Machine>
  TOWPATH_KERNEL void run(std::uint64_t item) const {
    grid.visit<Machine>(item, [&](std::uint64_t row, std::uint64_t column) {
      store_float<Machine>(out, row * grid.columns + column, in.at<Machine>(row, column),
                           out_is_bf16);
    });
  }
};

/// Weights each token's rows and sums them in top-k order, to the same bits as the CPU does.
struct combining_job {
  static constexpr const char* kernel = "combine";
  static constexpr std::uint32_t max_warps = 8192;

  /// [tokens][hidden]
  lane_grid grid;
  std::uint32_t top_k;
  /// [tokens][top k][hidden], and float [tokens][top k]
  address rows;
  address weights;
  address out;
  /// In elements.
  std::int64_t token_stride;
  std::int64_t column_stride;
  bool rows_are_bf16;
  bool out_is_bf16;

  std::uint64_t items() const { return grid.items(); }

  template <class Machine>
  TOWPATH_KERNEL void run(std::uint64_t item) const {
    grid.visit<Machine>(item, [&](std::uint64_t token, std::uint64_t column) {
      float sum = 0;
      for (auto row = token * top_k; row < (token + 1) * top_k; ++row) {
        const auto at = row * grid.columns + column;
        sum += load<Machine, float>(weights, row) *
               (rows_are_bf16 ? widen_bf16(load<Machine, std::uint16_t>(rows, at))
                              : load<Machine, float>(rows, at));
      }
      store_float<Machine>(out, token * token_stride + column * column_stride, sum, out_is_bf16);
    });
  }
};

} // namespace towpath::gpu
